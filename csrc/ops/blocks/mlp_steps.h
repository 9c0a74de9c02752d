// The private operators of an MLP's backward pass, around which a compiler traces.
#pragma once

#include "ops/common/arguments.h"
#include "ops/common/gating.h"

namespace torch_ext::ops {

struct MlpHiddenBackward {
  static constexpr const char* kName = "_mlp_hidden_backward";
  Tensor grad, down, pre_activations;
  Gating gating;
  bool wants_hidden;
  OptionalDtype bias_dtype;

  static auto fields(auto& x) {
    return std::tie(x.grad, x.down, x.pre_activations, x.gating.activation, x.wants_hidden,
                    x.bias_dtype, x.gating.limit, x.gating.up_offset);
  }

  // As OwnLayers::step_backward.
  std::tuple<Tensor, Tensor, Tensor> run() const;
};

// grads[0] @ up + grads[1] @ gate.
struct MlpInputBackward {
  static constexpr const char* kName = "_mlp_input_backward";
  Tensor grads, up, gate;
  at::ScalarType dtype;

  static auto fields(auto& x) { return std::tie(x.grads, x.up, x.gate, x.dtype); }

  Tensor run() const;
};

}  // namespace torch_ext::ops
