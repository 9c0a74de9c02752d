// The backward pass of mlp. As in PyTorch, it keeps no bias, and the input only for a weight's
// sake.
#include <ATen/OpMathType.h>

#include "ops/common/layer_checks.h"
#include "ops/mlp/node.h"
#include "ops/products/gemm_operator.h"

namespace torch_ext::ops {
namespace {

class MlpBackward final : public MlpNode {
 public:
  using MlpNode::MlpNode;

 private:
  Tensor input() const override {
    return saved_[kInput].defined() ? saved_[kInput]
                                    : inputs_.zeros_for(kInput, saved_[kUp].options());
  }

  // The kept pre-activations give the values, and their layers only the derivatives.
  Tensor formula(const MlpArgs& args) const override {
    const auto first = [&](int64_t index, const Tensor& weight, const OptionalTensor& bias) {
      const Tensor layer = run_gemm({.a = as_rows(args.input),
                                     .b = weight.t(),
                                     .bias = bias,
                                     .out_dtype = at::toOpMathType(weight.scalar_type())});
      const Tensor kept = unpadded(saved_[kPreActivations])[index];
      return layer.sub(layer.detach()).add(kept).to(kept.scalar_type());
    };
    const Tensor hidden =
        hidden_of(activation_, first(0, args.up, args.up_bias),
                  given(args.gate) ? first(1, *args.gate, args.gate_bias) : Tensor());
    return run_gemm({.a = hidden, .b = args.down.t()})
        .view_symint(layer_shape(args.input, args.down));
  }

  void through_layers(const Tensor& wide_grad) override {
    const Tensor& pre_activations = saved_[kPreActivations];
    const OptionalDtype weight_dtype = dtype_for(kUp, kGate);
    const OptionalDtype bias_dtype = dtype_for(kUpBias, kGateBias);
    const bool goes_on = inputs_.needs_grad(kInput) || weight_dtype || bias_dtype;
    if (!goes_on && !inputs_.needs_grad(kDown)) return;
    const Tensor grad = wide_grad.to(pre_activations.scalar_type());
    Tensor grads, hidden, bias_grads;
    if (goes_on) {
      std::tie(grads, hidden, bias_grads) = run_mlp_hidden_backward(
          grad, saved_[kDown], pre_activations, activation_, inputs_.needs_grad(kDown), bias_dtype);
    } else {
      hidden = hidden_of(activation_, pre_activations[0],
                         saved_[kGate].defined() ? pre_activations[1] : Tensor())
                   .unsqueeze(0);
    }
    if (inputs_.needs_grad(kDown)) {
      grads_[kDown] = weight_gradient(grad, unpadded(hidden)[0], kDown, inputs_.dtype(kDown));
      hidden.reset();
    }
    if (inputs_.needs_grad(kUpBias)) grads_[kUpBias] = bias_grads[0];
    if (inputs_.needs_grad(kGateBias)) grads_[kGateBias] = bias_grads[1];
    if (inputs_.needs_grad(kInput)) grads_[kInput] = input_gradient(grads);
    if (!weight_dtype) return;
    // One batched product for both weights.
    const int64_t first = inputs_.needs_grad(kUp) ? 0 : 1;
    const int64_t end = inputs_.needs_grad(kGate) ? 2 : 1;
    const Tensor both = weight_gradient(unpadded(grads).slice(0, first, end),
                                        as_rows(saved_[kInput]), kUp, *weight_dtype);
    for (int64_t i = first; i < end; ++i) grads_[i == 0 ? kUp : kGate] = both[i - first];
  }

  Tensor unpadded(const Tensor& matrices) const {
    return matrices.slice_symint(-1, 0, saved_[kUp].sym_size(0));
  }

  // Laid out like the weight, so that it is kept without a copy.
  Tensor weight_gradient(const Tensor& grad, const Tensor& input, Input weight,
                         at::ScalarType dtype) const {
    return is_by_columns(saved_[weight])
               ? run_gemm({.a = input.mT(), .b = grad, .out_dtype = dtype}).mT()
               : run_gemm({.a = grad.mT(), .b = input, .out_dtype = dtype});
  }

  Tensor input_gradient(const Tensor& grads) const {
    const at::ScalarType dtype = inputs_.dtype(kInput);
    const Tensor rows =
        saved_[kGate].defined()
            ? run_mlp_input_backward(grads, saved_[kUp], saved_[kGate], dtype)
            : run_gemm({.a = unpadded(grads)[0], .b = saved_[kUp], .out_dtype = dtype});
    return rows.view_symint(inputs_.shape(kInput));
  }
};

struct MlpPasses {
  using Backward = MlpBackward;

  static MlpForwardResults forward(const MlpArgs& args, bool first_layers_learn) {
    const auto [result, pre_activations] = run_mlp_forward(args);
    return {.result = result,
            .input = first_layers_learn ? args.input : Tensor(),
            .kept = {pre_activations}};
  }
};

}  // namespace

Tensor Mlp::differentiate(const Args& args, const Args& differentiated) {
  return args.in_fp8 ? fp8_mlp(args, &differentiated)
                     : MlpFunction<MlpPasses>::record(args, differentiated);
}

}  // namespace torch_ext::ops
