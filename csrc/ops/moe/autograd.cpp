// The backward pass of moe. It has two nodes, so that autograd frees the saved pre-activations
// before the gradient of `up` is allocated.
#include "ops/moe/moe.h"

namespace torch_ext::ops {
namespace {

// One call computes the outputs of both nodes.
struct MoeCall {
  Moe args;
  Tensor result, pre_activations;
  Routing routing;

  // The routing comes last.
  void save(AutogradContext* context, variable_list tensors, size_t weight) const {
    tensors.insert(tensors.end(), {routing.offsets, routing.slots, routing.tokens, routing.places});
    SavedInputs::save_tensors(context, std::move(tensors), {weight});
  }
};

struct MoeUpFunction : torch::autograd::Function<MoeUpFunction> {
  static constexpr bool is_traceable = true;
  enum Saved : uint8_t { kInput, kUp, kBias, kRouting };

  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& up,
                        const OptionalTensor& bias, const MoeCall& call) {
    SavedInputs::save(context, {input, up, bias});
    // The layer is linear, so only the weight's gradient needs the input, and nothing the bias.
    call.save(context, {up.requires_grad() ? call.args.input : Tensor(), call.args.up, Tensor()},
              kUp);
    return call.pre_activations;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_outputs) {
    const Tensor& grad = grad_outputs[0];
    const SavedInputs inputs(context);
    variable_list saved = inputs.tensors();
    const at::TensorList routing = at::TensorList(saved).slice(kRouting);
    if (!saved[kInput].defined()) saved[kInput] = inputs.zeros_for(kInput, saved[kUp].options());
    if (needs_formula(grad)) {
      if (inputs.needs_grad(kBias))
        saved[kBias] = inputs.zeros_for(kBias, grad.options().dtype(inputs.dtype(kBias)));
      variable_list grads = gradients_by_formula(
          {saved.begin(), saved.begin() + kRouting}, inputs, grad, [&](const variable_list& x) {
            return Moe{.input = x[kInput], .up = x[kUp], .up_bias = as_optional(x[kBias])}
                .up_formula(Routing::of(routing));
          });
      grads.emplace_back();
      return grads;
    }
    const BackwardGuard guard(grad);
    const auto [input_grad, up_grad, bias_grad] =
        call(MoeUpBackward{.grad = grad,
                           .input = saved[kInput],
                           .up = saved[kUp],
                           .routing = routing,
                           .input_dtype = inputs.dtype_if_wanted(kInput),
                           .up_dtype = inputs.dtype_if_wanted(kUp),
                           .bias_dtype = inputs.dtype_if_wanted(kBias),
                           .by_columns = is_by_columns(saved[kUp])});
    return {input_grad, up_grad, bias_grad, Tensor()};
  }
};

struct MoeDownFunction : torch::autograd::Function<MoeDownFunction> {
  static constexpr bool is_traceable = true;
  enum Saved : uint8_t { kPreActivations, kWeights, kDown, kBias, kIds, kRouting };

  static Tensor forward(AutogradContext* context, const Tensor& pre_activations,
                        const Tensor& weights, const Tensor& down, const OptionalTensor& bias,
                        const MoeCall& call) {
    SavedInputs::save(context, {pre_activations, weights, down, bias});
    call.save(
        context,
        {pre_activations, weights, call.args.down, bias.value_or(Tensor()), call.args.expert_ids},
        kDown);
    save_gating(context, call.args.gating);
    context->saved_data["interleaved"] = call.args.interleaved;
    return call.result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_outputs) {
    const Tensor& grad = grad_outputs[0];
    const SavedInputs inputs(context);
    const variable_list saved = inputs.tensors();
    const at::TensorList routing = at::TensorList(saved).slice(kRouting);
    const Gating gating = saved_gating(context);
    const bool interleaved = context->saved_data["interleaved"].toBool();
    if (needs_formula(grad)) {
      variable_list grads = gradients_by_formula(
          {saved.begin(), saved.begin() + kIds}, inputs, grad, [&](const variable_list& x) {
            const Moe args{.expert_ids = saved[kIds],
                           .expert_weights = x[kWeights],
                           .down = x[kDown],
                           .down_bias = as_optional(x[kBias]),
                           .gating = gating,
                           .interleaved = interleaved};
            return args.down_formula(x[kPreActivations], Routing::of(routing));
          });
      grads.emplace_back();
      return grads;
    }
    const BackwardGuard guard(grad);
    const auto [pre_activation_grads, weights_grad, down_grad, bias_grad] =
        call(MoeDownBackward{.grad = grad,
                             .pre_activations = saved[kPreActivations],
                             .expert_ids = saved[kIds],
                             .expert_weights = saved[kWeights],
                             .down = saved[kDown],
                             .down_bias = as_optional(saved[kBias]),
                             .routing = routing,
                             .gating = gating,
                             .wants_pre_activations = inputs.needs_grad(kPreActivations),
                             .wants_weights = inputs.needs_grad(kWeights),
                             .down_dtype = inputs.dtype_if_wanted(kDown),
                             .bias_dtype = inputs.dtype_if_wanted(kBias),
                             .by_columns = is_by_columns(saved[kDown]),
                             .interleaved = interleaved});
    return {pre_activation_grads, weights_grad, down_grad, bias_grad, Tensor()};
  }
};

}  // namespace

Tensor Moe::differentiate(const Moe& to) const {
  if (precision == Precision::Fp8) return in_fp8(&to);
  const auto [result, kept, offsets, slots, tokens, places] =
      call_below_autograd(MoeForward{*this});
  const MoeCall done{*this, result, kept, {offsets, slots, tokens, places}};
  const Tensor pre_activations = MoeUpFunction::apply(to.input, to.up, up_bias, done);
  return MoeDownFunction::apply(pre_activations, expert_weights, to.down, down_bias, done);
}

}  // namespace torch_ext::ops
