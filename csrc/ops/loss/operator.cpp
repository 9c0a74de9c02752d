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

struct LossFunction : torch::autograd::Function<LossFunction> {
  static constexpr bool is_traceable = true;
  // These are saved, and then the forward pass's state.
  enum Input : uint8_t { kInput, kWeight, kTarget, kBias, kState };

  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& weight,
                        const Tensor& target, const OptionalTensor& bias, const LossArgs& args) {
    const at::AutoDispatchBelowADInplaceOrView below;
    const std::array wanted{input.requires_grad(), weight.requires_grad(), requires_grad(bias)};
    const c10::SymInt chunk_tokens = chunk_tokens_for(args);
    const variable_list results = run_loss_forward(args, chunk_tokens, wanted);
    // PyTorch keeps no bias, nor the input of a frozen weight, so a program may change those.
    const Tensor bias_values = args.bias.value_or(Tensor());
    variable_list saved{wanted[kWeight] ? args.input : args.input.clone(), args.weight, target,
                        given(args.bias) ? bias_values.clone() : bias_values};
    saved.insert(saved.end(), results.begin() + 1, results.end());
    SavedInputs::save(context, {input, weight, target, bias});
    SavedInputs::save_tensors(context, std::move(saved), {kWeight});
    auto& data = context->saved_data;
    data["chunk_tokens"] = chunk_tokens;
    data["reduction"] = static_cast<int64_t>(args.reduction);
    data["ignore_index"] = args.ignore_index;
    data["label_smoothing"] = args.label_smoothing;
    data["softcap"] = args.softcap.value_or(0);
    return results[0];
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_outputs) {
    const SavedInputs inputs(context);
    variable_list saved = inputs.tensors();
    auto& data = context->saved_data;
    const auto number = [&](const char* name) {
      return data[name].toSymFloat().guard_float(__FILE__, __LINE__);
    };
    const auto args_of = [&](const variable_list& x) -> LossArgs {
      return {x[kInput],
              x[kWeight],
              x[kTarget],
              as_optional(x[kBias]),
              static_cast<LossReduction>(data["reduction"].toInt()),
              data["ignore_index"].toInt(),
              number("label_smoothing"),
              number("softcap") > 0 ? std::optional(number("softcap")) : std::nullopt};
    };
    const Tensor& grad = grad_outputs[0];
    if (needs_formula(grad)) {
      for (const Input input : {kInput, kBias}) {
        if (saved[input].defined()) saved[input] = inputs.in_place_of(input, saved[input]);
      }
      variable_list grads =
          gradients_by_formula({saved.begin(), saved.begin() + kState}, inputs, grad,
                               [&](const variable_list& x) { return Loss::unfused(args_of(x)); });
      grads.emplace_back();
      return grads;
    }
    const BackwardGuard guard(grad);
    const auto dtype = [&](Input input) {
      return inputs.needs_grad(input) ? OptionalDtype(inputs.dtype(input)) : std::nullopt;
    };
    const auto [input_grad, weight_grad, bias_grad] = run_loss_backward(
        args_of(saved), data["chunk_tokens"].toSymInt(), grad, at::TensorList(saved).slice(kState),
        {dtype(kInput), dtype(kWeight), dtype(kBias)});
    return {input_grad, weight_grad, Tensor(), bias_grad, Tensor()};
  }
};

template <class... Flat>
auto loss_handle(LossArgs (* /*pack*/)(Flat...)) {
  return find_operator(Loss::kName).typed<Tensor(Flat...)>();
}

}  // namespace

std::string_view name_of(LossReduction reduction) {
  return kReductions[static_cast<size_t>(reduction)];
}

LossArgs Loss::pack(const Tensor& input, const Tensor& weight, const Tensor& target,
                    const OptionalTensor& bias, std::string_view reduction, int64_t ignore_index,
                    double label_smoothing, std::optional<double> softcap) {
  const auto* found = std::ranges::find(kReductions, reduction);
  TORCH_CHECK(found != kReductions.end(), kName,
              ": expected reduction to be 'mean', 'sum' or 'none', got '", reduction, "'");
  const auto parsed = static_cast<LossReduction>(found - kReductions.begin());
  return {input, weight, target, bias, parsed, ignore_index, label_smoothing, softcap};
}

ResultSpec Loss::check(const Args& args) {
  const Named input{"input", args.input};
  const Tensor& target = args.target;
  check_layer(kName, args.input, {"weight", args.weight});
  if (given(args.bias)) check_bias(kName, {"bias", *args.bias}, args.weight.sym_size(0), input);
  check_same_device(kName, {"target", target}, input);
  TORCH_CHECK(target.scalar_type() == at::kLong || target.scalar_type() == at::kInt, kName,
              ": expected target to hold class indices of torch.int64 or torch.int32, got ",
              dtype_name(target.scalar_type()));
  const c10::SymIntArrayRef tokens = args.input.sym_sizes().slice(0, args.input.dim() - 1);
  TORCH_CHECK(std::ranges::equal(target.sym_sizes(), tokens, expect_equal), kName,
              ": expected target of shape ", tokens, " for input of shape ", args.input.sym_sizes(),
              ", got ", target.sym_sizes());
  TORCH_CHECK(0 <= args.label_smoothing && args.label_smoothing <= 1, kName,
              ": expected label_smoothing from 0 to 1, got ", args.label_smoothing);
  const double softcap = args.softcap.value_or(1);
  TORCH_CHECK(softcap > 0 && std::isnormal(static_cast<float>(softcap)), kName,
              ": expected softcap to be None or a positive, finite number, got ", softcap);
  const bool keeps_tokens = args.reduction == LossReduction::None;
  return {keeps_tokens ? c10::SymDimVector(tokens) : c10::SymDimVector(),
          at::toOpMathType(args.input.scalar_type())};
}

Tensor Loss::call(const Args& args) {
  static const auto op = loss_handle(pack);
  return call_loss(op, args);
}

Tensor Loss::unfused(const Args& args) {
  Tensor logits = run_gemm({.a = as_rows(args.input),
                            .b = args.weight.t(),
                            .bias = args.bias,
                            .out_dtype = at::toOpMathType(args.input.scalar_type())});
  if (args.softcap) logits = logits.div(*args.softcap).tanh().mul(*args.softcap);
  constexpr std::array<int64_t, 3> kOfAten{at::Reduction::Mean, at::Reduction::Sum,
                                           at::Reduction::None};
  const Tensor loss = at::cross_entropy_loss(logits, args.target.flatten().to(at::kLong), {},
                                             kOfAten[static_cast<size_t>(args.reduction)],
                                             args.ignore_index, args.label_smoothing);
  return args.reduction == LossReduction::None ? loss.view_as(args.target) : loss;
}

Tensor Loss::differentiate(const Args& args, const Args& differentiated) {
  return differentiated.with_tensors(
      [&](const auto&... tensors) { return LossFunction::apply(tensors..., args); });
}

LossArgs Loss::autocast(Args& args) {
  autocast_addend(args.bias, args.input.device().type());
  Args differentiated = args;
  autocast_pair(args.input, differentiated.input);
  autocast_pair(args.weight, differentiated.weight);
  return differentiated;
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  const std::string common =
      "(Tensor input, Tensor weight, Tensor target, Tensor? bias, str reduction, "
      "int ignore_index, float label_smoothing, float? softcap, SymInt chunk_tokens, ";
  BlockOperator<Loss>::define(
      library,
      "linear_cross_entropy(Tensor input, Tensor weight, Tensor target, Tensor? bias=None, *, "
      "str reduction='mean', int ignore_index=-100, float label_smoothing=0.0, "
      "float? softcap=None) -> Tensor",
      {"_linear_cross_entropy_forward" + common + "bool[3] wanted) -> Tensor[]",
       "_linear_cross_entropy_backward" + common +
           "Tensor grad, Tensor[] state, ScalarType? input_dtype, ScalarType? weight_dtype, "
           "ScalarType? bias_dtype) -> (Tensor, Tensor, Tensor)"});
  implement_loss(library, c10::DispatchKey::Meta, nullptr);
  implement_loss(library, c10::DispatchKey::CPU, composed_chunk);
}

}  // namespace torch_ext::ops
