// The steps of MoeKernels for any call: by the backend's kernel, or composed of other operators.
#pragma once

#include "ops/moe/kernels.h"

namespace torch_ext::ops {

Routing empty_routing(const Tensor& expert_ids, const c10::SymInt& experts);

struct MoeSteps {
  const MoeKernels* kernels;

  Routing route(const Tensor& expert_ids, int64_t experts) const;
  void hidden_forward(const Tensor& input, const Routing& routing, const Tensor& up,
                      const OptionalTensor& up_bias, Activation activation, bool keeps_up,
                      const Tensor& pre_activations, const Tensor& hidden) const;
  void hidden_backward(const Tensor& grad, const Routing& routing, const Tensor& scores,
                       const Tensor& down, Activation activation, const Tensor& pre_activations,
                       const Tensor& pre_activation_grads, const Tensor& scaled_hidden,
                       const Tensor& score_grads) const;
  void weight_gradient(const Tensor& by_place, const Tensor& by_token, const Routing& routing,
                       bool is_peak, const Tensor& out) const;
};

// The scaled_hidden of hidden_backward, without its product.
void scale_hidden(const Tensor& pre_activations, const Tensor& scores, Activation activation,
                  const Tensor& scaled_hidden);

}  // namespace torch_ext::ops
