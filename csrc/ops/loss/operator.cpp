// Schemas, checks, autocast and autograd of linear_cross_entropy and linear_logprobs, and their
// formulas.
#include <ATen/OpMathType.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/nll_loss.h>
#include <ATen/ops/zeros_like.h>

#include <cmath>

#include "ops/common/layer_checks.h"
#include "ops/loss/budget.h"
#include "ops/loss/passes.h"
#include "ops/products/gemm_operator.h"

namespace torch_ext::ops {
namespace {

// In the order of LossReduction.
constexpr std::array<std::string_view, 3> kReductions{"mean", "sum", "none"};

// The loss has one result, and the log-probabilities a list.
variable_list as_list(const Tensor& result) { return {result}; }
variable_list as_list(const variable_list& results) { return results; }

size_t count_results(const Loss& args) { return args.statistics ? 4 : 1; }

template <class Op>
struct LossNode {
  // These are saved, and then the forward pass's state.
  enum Input : uint8_t { kInput, kWeight, kTarget, kBias, kState };

  static variable_list forward(AutogradContext* context, const Op& args, const Op& to) {
    const Learns wanted{to.input.requires_grad(), to.weight.requires_grad(),
                        requires_grad(to.bias)};
    const c10::SymInt chunk_tokens = chunk_tokens_for(args, wanted);
    variable_list results = call(ForwardOf<Op>{args, chunk_tokens, wanted});
    // PyTorch's loss keeps no bias, nor the input of a frozen weight, so a program may change
    // those.
    variable_list saved = tensors_of(args);
    if (!wanted[kWeight] && !args.is_logprobs) saved[kInput] = saved[kInput].clone();
    if (given(args.bias)) saved[kBias] = saved[kBias].clone();
    const auto state = results.begin() + static_cast<int64_t>(count_results(args));
    saved.insert(saved.end(), state, results.end());
    results.erase(state, results.end());
    SavedInputs::save_tensors(context, std::move(saved), {kWeight});
    auto& data = context->saved_data;
    data["chunk_tokens"] = chunk_tokens;
    data["reduction"] = static_cast<int64_t>(args.reduction);
    data["ignore_index"] = args.ignore_index;
    data["label_smoothing"] = args.label_smoothing;
    if (args.softcap) data["softcap"] = *args.softcap;
    if (args.temperature != 1) data["temperature"] = args.temperature;
    if (args.statistics) {
      context->mark_non_differentiable({results[2], results[3]});
      context->set_materialize_grads(false);
    }
    return results;
  }

  static variable_list backward(AutogradContext* context, const SavedInputs& inputs,
                                variable_list upstream) {
    variable_list saved = inputs.tensors();
    auto& data = context->saved_data;
    const Op options = Loss{.reduction = static_cast<LossReduction>(data["reduction"].toInt()),
                            .ignore_index = data["ignore_index"].toInt(),
                            .label_smoothing = saved_number(context, "label_smoothing").value_or(0),
                            .softcap = saved_number(context, "softcap"),
                            .temperature = saved_number(context, "temperature").value_or(1),
                            .statistics = upstream.size() > 1};
    upstream.resize(2);
    if (!upstream[0].defined() && !upstream[1].defined()) return {};
    if (std::ranges::any_of(upstream,
                            [](const Tensor& x) { return x.defined() && needs_formula(x); })) {
      for (const Input input : {kInput, kBias}) {
        if (saved[input].defined()) saved[input] = inputs.in_place_of(input, saved[input]);
      }
      return gradients_by_formula(
          {saved.begin(), saved.begin() + kState}, inputs, upstream,
          [&](const variable_list& x) { return as_list(with_tensors(options, x).unfused()); });
    }
    const Tensor grad = upstream[0].defined() ? upstream[0] : at::zeros_like(upstream[1]);
    const BackwardGuard guard(grad);
    const LossGradients wanted{data["chunk_tokens"].toSymInt(),
                               grad,
                               at::TensorList(saved).slice(kState),
                               {inputs.dtype_if_wanted(kInput), inputs.dtype_if_wanted(kWeight),
                                inputs.dtype_if_wanted(kBias)},
                               upstream[1]};
    const auto [input_grad, weight_grad, bias_grad] =
        call(BackwardOf<Op>{with_tensors(options, saved), wanted});
    return {input_grad, weight_grad, Tensor(), bias_grad};
  }
};

variable_list results_of(const Loss& args) {
  args.check();
  variable_list results =
      loss_forward(args, args.input.is_meta() ? 0 : chunk_tokens_for(args, {}), {});
  results.resize(count_results(args));
  return results;
}

template <class Op>
void define_steps(torch::Library& library, const std::string& options, const char* upstream = "") {
  const std::string common = "(Tensor input, Tensor weight, Tensor target, Tensor? bias, " +
                             options + ", SymInt chunk_tokens, ";
  define_step<ForwardOf<Op>>(library, common + "bool[3] wanted) -> Tensor[]");
  define_step<BackwardOf<Op>>(library,
                              c10::str(common,
                                       "Tensor grad, Tensor[] state, ScalarType? input_dtype, "
                                       "ScalarType? weight_dtype, ScalarType? bias_dtype",
                                       upstream, ") -> (Tensor, Tensor, Tensor)"));
}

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
  const char* op = caller();
  const Named first{"input", input};
  check_layer(op, input, {"weight", weight});
  if (given(bias)) check_bias(op, {"bias", *bias}, weight.sym_size(0), first);
  check_same_device(op, {"target", target}, first);
  TORCH_CHECK(is_index(target.scalar_type()), op,
              ": expected target to hold class indices of torch.int64 or torch.int32, got ",
              dtype_name(target.scalar_type()));
  const c10::SymIntArrayRef tokens = input.sym_sizes().slice(0, input.dim() - 1);
  TORCH_CHECK(expect_same_shape(target.sym_sizes(), tokens), op, ": expected target of shape ",
              tokens, " for input of shape ", input.sym_sizes(), ", got ", target.sym_sizes());
  TORCH_CHECK(0 <= label_smoothing && label_smoothing <= 1, op,
              ": expected label_smoothing from 0 to 1, got ", label_smoothing);
  const double cap = softcap.value_or(1);
  TORCH_CHECK(cap > 0 && std::isnormal(static_cast<float>(cap)), op,
              ": expected softcap to be None or a positive, finite number, got ", cap);
  const auto inverse = static_cast<float>(1 / temperature);
  TORCH_CHECK(temperature > 0 && std::isnormal(inverse) && std::isnormal(1 / inverse), op,
              ": expected a positive, finite temperature, got ", temperature);
  const bool keeps_tokens = reduction == LossReduction::None;
  return {keeps_tokens ? c10::SymDimVector(tokens) : c10::SymDimVector(),
          at::toOpMathType(input.scalar_type())};
}

Tensor Loss::run() const { return results_of(*this)[0]; }

variable_list Logprobs::run() const { return results_of(*this); }

// An ignored token's row may hold anything.
Tensor Loss::logits() const {
  const Tensor is_ignored = target.flatten().to(at::kLong).eq(ignore_index).unsqueeze(1);
  Tensor x = run_gemm({.a = as_rows(input).masked_fill(is_ignored, 0),
                       .b = weight.t(),
                       .bias = bias,
                       .out_dtype = at::toOpMathType(input.scalar_type())});
  if (softcap) x = x.div(*softcap).tanh().mul(*softcap);
  return temperature != 1 ? x.div(temperature) : x;
}

variable_list Logprobs::unfused() const {
  const Tensor x = logits(), classes = target.flatten().to(at::kLong);
  const Tensor all = x.log_softmax(1), is_ignored = classes.eq(ignore_index);
  variable_list results{at::nll_loss(all, classes, {}, at::Reduction::None, ignore_index).neg()};
  if (statistics && weight.sym_size(0) == 0) {
    results.insert(results.end(), {results[0], is_ignored.logical_not(), results[0].detach()});
  } else if (statistics) {
    const Tensor finite = all.masked_fill(all.isneginf(), 0);
    results.insert(results.end(), {all.exp().mul(finite).sum(1).neg(), x.argmax(1).eq(classes),
                                   x.detach().mean(1)});
  }
  for (Tensor& each : results) each = each.masked_fill(is_ignored, 0).view_as(target);
  return results;
}

Tensor Loss::unfused() const {
  constexpr std::array<int64_t, 3> kOfAten{at::Reduction::Mean, at::Reduction::Sum,
                                           at::Reduction::None};
  const Tensor loss = at::cross_entropy_loss(logits(), target.flatten().to(at::kLong), {},
                                             kOfAten[static_cast<size_t>(reduction)], ignore_index,
                                             label_smoothing);
  return reduction == LossReduction::None ? loss.view_as(target) : loss;
}

Tensor Loss::differentiate(const Loss& to) const {
  return OperatorFunction<LossNode<Loss>>::record(*this, to)[0];
}

variable_list Logprobs::differentiate(const Logprobs& to) const {
  return OperatorFunction<LossNode<Logprobs>>::record(*this, to);
}

Loss Loss::autocast() {
  autocast_addend(bias, input.device().type());
  Loss to = *this;
  autocast_pair(input, to.input);
  autocast_pair(weight, to.weight);
  return to;
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  const std::string tensors = "Tensor input, Tensor weight, Tensor target, Tensor? bias=None";
  BlockOperator<Loss>::define(library, tensors,
                              "str reduction='mean', int ignore_index=-100, float "
                              "label_smoothing=0.0, float? softcap=None");
  define_steps<Loss>(library,
                     "str reduction, int ignore_index, float label_smoothing, float? softcap");
  BlockOperator<Logprobs>::define(
      library, tensors,
      "float temperature=1.0, float? softcap=None, int ignore_index=-100, bool statistics=False",
      "Tensor[]");
  define_steps<Logprobs>(library,
                         "float temperature, float? softcap, int ignore_index, bool statistics",
                         ", Tensor? entropy_grad");
}

}  // namespace torch_ext::ops
