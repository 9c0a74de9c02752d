// The autograd node of mlp, around the products of one precision.
#pragma once

#include "ops/mlp/mlp.h"

namespace torch_ext::ops {

// One backward pass.
class MlpNode {
 public:
  explicit MlpNode(AutogradContext* context);
  virtual ~MlpNode() = default;

  variable_list run(const Tensor& grad);

  enum Input : uint8_t { kInput, kUp, kDown, kGate, kUpBias, kGateBias, kDownBias, kResidual };

 protected:
  // The inputs before kDownBias are saved, and then what else the forward pass keeps.
  static constexpr size_t kPreActivations = kDownBias;
  static constexpr size_t kInputs = kResidual + 2;

  // These two serve where the pass must be differentiable. A bias that was not saved comes as
  // zeros.
  virtual Tensor input() const = 0;
  virtual Tensor formula(const MlpArgs& args) const = 0;

  // Sets the gradients of the inputs before kDownBias.
  virtual void through_layers(const Tensor& grad) = 0;

  // Of a pair of inputs whose gradients are computed together.
  OptionalDtype dtype_for(Input first, Input second) const;

  SavedInputs inputs_;
  variable_list saved_;
  Activation activation_;
  variable_list grads_ = variable_list(kInputs);
};

struct MlpForwardResults {
  Tensor result;
  // What is saved in the place of each, if anything.
  OptionalTensor input, up_bias, gate_bias;
  // The pre-activations first.
  variable_list kept;
};

// Passes has forward(args, first_layers_learn), and an MlpNode as Backward.
template <class Passes>
struct MlpFunction : torch::autograd::Function<MlpFunction<Passes>> {
  static constexpr bool is_traceable = true;

  static Tensor record(const MlpArgs& args, const MlpArgs& differentiated) {
    return differentiated.with_tensors(
        [&](const auto&... tensors) { return MlpFunction::apply(tensors..., args); });
  }

  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& up,
                        const Tensor& down, const OptionalTensor& gate,
                        const OptionalTensor& up_bias, const OptionalTensor& gate_bias,
                        const OptionalTensor& down_bias, const OptionalTensor& residual,
                        const MlpArgs& args) {
    const at::AutoDispatchBelowADInplaceOrView below;
    const MlpForwardResults results =
        Passes::forward(args, up.requires_grad() || requires_grad(gate));
    SavedInputs::save(context, {input, up, down, gate, up_bias, gate_bias, down_bias, residual});
    const Tensor none;
    variable_list saved{results.input.value_or(none),
                        args.up,
                        args.down,
                        args.gate.value_or(none),
                        results.up_bias.value_or(none),
                        results.gate_bias.value_or(none)};
    saved.insert(saved.end(), results.kept.begin(), results.kept.end());
    SavedInputs::save_tensors(context, std::move(saved),
                              {MlpNode::kUp, MlpNode::kDown, MlpNode::kGate});
    context->saved_data["activation"] = static_cast<int64_t>(args.activation);
    return results.result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_outputs) {
    return typename Passes::Backward(context).run(grad_outputs[0]);
  }
};

}  // namespace torch_ext::ops
