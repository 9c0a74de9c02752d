// The operator moe, and the private ones that its autograd calls.
#pragma once

#include "ops/blocks/block.h"
#include "ops/blocks/two_layers.h"
#include "ops/moe/routing.h"

namespace torch_ext::ops {

inline constexpr const char* kMoePositional =
    "Tensor input, Tensor expert_ids, Tensor expert_weights, Tensor up, Tensor down";
std::string moe_keywords();

struct Moe {
  static constexpr const char* kName = "moe";
  Tensor input;                       // [..., H]
  Tensor expert_ids, expert_weights;  // [..., k]
  Tensor up;                          // [E, 2I, H]
  Tensor down;                        // [E, H, I]
  OptionalTensor up_bias, down_bias;
  Gating gating;
  Precision precision = Precision::Own;
  bool interleaved = false;

  static auto fields(auto& x) {
    return std::tie(x.input, x.expert_ids, x.expert_weights, x.up, x.down, x.gating.activation,
                    x.up_bias, x.down_bias, x.precision, x.gating.limit, x.gating.up_offset,
                    x.interleaved);
  }

  void check() const;
  Tensor run() const;
  Tensor unfused() const;
  Tensor differentiate(const Moe& to) const;
  Moe autocast();

  // Of checked arguments, not in FP8.
  Routing routing() const;
  TwoLayers::Forward forward(const Routing& sorted, bool keeps,
                             ExpertAdapters* adapters = nullptr) const;

  // In differentiable operators: from the input to the pre-activations, from those to the result,
  // and the last step of that, from the hidden values.
  Tensor up_formula(const Routing& routing) const;
  Tensor down_formula(const Tensor& pre_activations, const Routing& routing) const;
  Tensor sum_formula(const Tensor& hidden, const Routing& routing) const;

  // Of checked arguments in FP8. With null, nothing is kept for a backward pass.
  Tensor in_fp8(const Moe* to) const;
  // Only its forward pass is rounded.
  Tensor fp8_formula() const;
};

// Not in FP8. The result, the pre-activations by place, and the members of the routing.
struct MoeForward : Moe {
  static constexpr const char* kName = "_moe_forward";

  std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> run() const;
};

// The backward pass from the result to the pre-activations. A gradient is wanted if it has a type.
struct MoeDownBackward {
  static constexpr const char* kName = "_moe_down_backward";
  Tensor grad, pre_activations, expert_ids, expert_weights, down;
  OptionalTensor down_bias;
  at::TensorList routing;
  Gating gating;
  bool wants_pre_activations, wants_weights;
  OptionalDtype down_dtype, bias_dtype;
  // Of down's gradient. A compiler may change the strides of `down` itself.
  bool by_columns;
  bool interleaved;
  // No argument.
  ExpertAdapters* adapters = nullptr;

  static auto fields(auto& x) {
    return std::tie(x.grad, x.pre_activations, x.expert_ids, x.expert_weights, x.down, x.down_bias,
                    x.routing, x.gating.activation, x.wants_pre_activations, x.wants_weights,
                    x.down_dtype, x.bias_dtype, x.by_columns, x.gating.limit, x.gating.up_offset,
                    x.interleaved);
  }

  void check() const;
  // The gradients of pre_activations, expert_weights, down and down_bias.
  std::tuple<Tensor, Tensor, Tensor, Tensor> run() const;
};

// The same, from the pre-activations on.
struct MoeUpBackward {
  static constexpr const char* kName = "_moe_up_backward";
  Tensor grad, input, up;
  at::TensorList routing;
  OptionalDtype input_dtype, up_dtype, bias_dtype;
  bool by_columns;
  // No argument.
  ExpertAdapters* adapters = nullptr;

  static auto fields(auto& x) {
    return std::tie(x.grad, x.input, x.up, x.routing, x.input_dtype, x.up_dtype, x.bias_dtype,
                    x.by_columns);
  }

  void check() const;
  // The gradients of input, up and up_bias.
  std::tuple<Tensor, Tensor, Tensor> run() const;
};

}  // namespace torch_ext::ops
