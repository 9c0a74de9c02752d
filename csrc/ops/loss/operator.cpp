// Schemas, checks, autocast and autograd of linear_cross_entropy, and its formula.
#include <ATen/OpMathType.h>
#include <ATen/ops/cross_entropy_loss.h>

#include <cmath>

#include "ops/common/layer_checks.h"
#include "ops/loss/loss.h"
#include "ops/products/gemm_operator.h"

namespace torch_ext::ops {
namespace {

// In the order of LossReduction.
constexpr std::array<std::string_view, 3> kReductions{"mean", "sum", "none"};

struct LossNode {
  // These are saved, and then the forward pass's state.
  enum Input : uint8_t { kInput, kWeight, kTarget, kBias, kState };

  static Tensor forward(AutogradContext* context, const Loss& args, const Loss& to) {
    const std::array wanted{to.input.requires_grad(), to.weight.requires_grad(),
                            requires_grad(to.bias)};
    const c10::SymInt chunk_tokens = chunk_tokens_for(args);
    const variable_list results = call(LossForward{args, chunk_tokens, wanted});
    // PyTorch keeps no bias, nor the input of a frozen weight, so a program may change those.
    variable_list saved = tensors_of(args);
    if (!wanted[kWeight]) saved[kInput] = saved[kInput].clone();
    if (given(args.bias)) saved[kBias] = saved[kBias].clone();
    saved.insert(saved.end(), results.begin() + 1, results.end());
    SavedInputs::save_tensors(context, std::move(saved), {kWeight});
    auto& data = context->saved_data;
    data["chunk_tokens"] = chunk_tokens;
    data["reduction"] = static_cast<int64_t>(args.reduction);
    data["ignore_index"] = args.ignore_index;
    data["label_smoothing"] = args.label_smoothing;
    if (args.softcap) data["softcap"] = *args.softcap;
    return results[0];
  }

  static variable_list backward(AutogradContext* context, const SavedInputs& inputs,
                                const Tensor& grad) {
    variable_list saved = inputs.tensors();
    auto& data = context->saved_data;
    const Loss options{.reduction = static_cast<LossReduction>(data["reduction"].toInt()),
                       .ignore_index = data["ignore_index"].toInt(),
                       .label_smoothing = saved_number(context, "label_smoothing").value_or(0),
                       .softcap = saved_number(context, "softcap")};
    if (needs_formula(grad)) {
      for (const Input input : {kInput, kBias}) {
        if (saved[input].defined()) saved[input] = inputs.in_place_of(input, saved[input]);
      }
      return gradients_by_formula(
          {saved.begin(), saved.begin() + kState}, inputs, grad,
          [&](const variable_list& x) { return with_tensors(options, x).unfused(); });
    }
    const BackwardGuard guard(grad);
    const auto [input_grad, weight_grad, bias_grad] =
        call(LossBackward{with_tensors(options, saved), data["chunk_tokens"].toSymInt(), grad,
                          at::TensorList(saved).slice(kState), inputs.dtype_if_wanted(kInput),
                          inputs.dtype_if_wanted(kWeight), inputs.dtype_if_wanted(kBias)});
    return {input_grad, weight_grad, Tensor(), bias_grad};
  }
};

}  // namespace

LossReduction Field<LossReduction>::parse(const char* op, Flat name) {
  const auto* found = std::ranges::find(kReductions, name);
  TORCH_CHECK(found != kReductions.end(), op,
              ": expected reduction to be 'mean', 'sum' or 'none', got '", name, "'");
  return static_cast<LossReduction>(found - kReductions.begin());
}

std::string_view Field<LossReduction>::flatten(LossReduction reduction) {
  return kReductions[static_cast<size_t>(reduction)];
}

ResultSpec Loss::check() const {
  const Named first{"input", input};
  check_layer(kName, input, {"weight", weight});
  if (given(bias)) check_bias(kName, {"bias", *bias}, weight.sym_size(0), first);
  check_same_device(kName, {"target", target}, first);
  TORCH_CHECK(is_index(target.scalar_type()), kName,
              ": expected target to hold class indices of torch.int64 or torch.int32, got ",
              dtype_name(target.scalar_type()));
  const c10::SymIntArrayRef tokens = input.sym_sizes().slice(0, input.dim() - 1);
  TORCH_CHECK(expect_same_shape(target.sym_sizes(), tokens), kName, ": expected target of shape ",
              tokens, " for input of shape ", input.sym_sizes(), ", got ", target.sym_sizes());
  TORCH_CHECK(0 <= label_smoothing && label_smoothing <= 1, kName,
              ": expected label_smoothing from 0 to 1, got ", label_smoothing);
  const double cap = softcap.value_or(1);
  TORCH_CHECK(cap > 0 && std::isnormal(static_cast<float>(cap)), kName,
              ": expected softcap to be None or a positive, finite number, got ", cap);
  const bool keeps_tokens = reduction == LossReduction::None;
  return {keeps_tokens ? c10::SymDimVector(tokens) : c10::SymDimVector(),
          at::toOpMathType(input.scalar_type())};
}

Tensor Loss::unfused() const {
  Tensor logits = run_gemm({.a = as_rows(input),
                            .b = weight.t(),
                            .bias = bias,
                            .out_dtype = at::toOpMathType(input.scalar_type())});
  if (softcap) logits = logits.div(*softcap).tanh().mul(*softcap);
  constexpr std::array<int64_t, 3> kOfAten{at::Reduction::Mean, at::Reduction::Sum,
                                           at::Reduction::None};
  const Tensor loss = at::cross_entropy_loss(logits, target.flatten().to(at::kLong), {},
                                             kOfAten[static_cast<size_t>(reduction)], ignore_index,
                                             label_smoothing);
  return reduction == LossReduction::None ? loss.view_as(target) : loss;
}

Tensor Loss::differentiate(const Loss& to) const {
  return OperatorFunction<LossNode>::record(*this, to);
}

Loss Loss::autocast() {
  autocast_addend(bias, input.device().type());
  Loss to = *this;
  autocast_pair(input, to.input);
  autocast_pair(weight, to.weight);
  return to;
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  BlockOperator<Loss>::define(library,
                              "Tensor input, Tensor weight, Tensor target, Tensor? bias=None",
                              "str reduction='mean', int ignore_index=-100, float "
                              "label_smoothing=0.0, float? softcap=None");
  const std::string common =
      "(Tensor input, Tensor weight, Tensor target, Tensor? bias, str reduction, "
      "int ignore_index, float label_smoothing, float? softcap, SymInt chunk_tokens, ";
  define_step<LossForward>(library, common + "bool[3] wanted) -> Tensor[]");
  define_step<LossBackward>(
      library, common +
                   "Tensor grad, Tensor[] state, ScalarType? input_dtype, "
                   "ScalarType? weight_dtype, ScalarType? bias_dtype) -> (Tensor, Tensor, Tensor)");
}

}  // namespace torch_ext::ops
