// The arguments of moe, and of the private operators that its autograd calls.
#pragma once

#include "ops/blocks/block.h"
#include "ops/moe/kernels.h"
#include "ops/quantize/precision.h"

namespace torch_ext::ops {

struct MoeArgs {
  Tensor input;                       // [..., H]
  Tensor expert_ids, expert_weights;  // [..., k]
  Tensor up;                          // [E, 2I, H]
  Tensor down;                        // [E, H, I]
  Activation activation;
  OptionalTensor up_bias, down_bias;
  bool in_fp8 = false;

  template <class Visit>
  auto with_tensors(Visit visit) const {
    return visit(input, expert_ids, expert_weights, up, down, up_bias, down_bias);
  }
};

struct Moe {
  using Args = MoeArgs;
  static constexpr const char* kName = "moe";

  static Args pack(const Tensor& input, const Tensor& expert_ids, const Tensor& expert_weights,
                   const Tensor& up, const Tensor& down, std::string_view activation,
                   const OptionalTensor& up_bias, const OptionalTensor& down_bias,
                   PrecisionName precision) {
    return {input,   expert_ids, expert_weights,
            up,      down,       parse_activation_of(kName, activation),
            up_bias, down_bias,  names_fp8(kName, precision)};
  }

  static void check(const Args& args);
  static Tensor call(const Args& args);
  static Tensor unfused(const Args& args);
  static Tensor differentiate(const Args& args, const Args& differentiated);
  static Args autocast(Args& args);
};

// Not in FP8. The result, the pre-activations by place, and the members of the routing.
using MoeForwardResults = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor>;

MoeForwardResults run_moe_forward(const MoeArgs& args);

// expert_ids is [T, k].
Routing run_moe_route(const Tensor& expert_ids, const c10::SymInt& experts);

// From the members in their order.
inline Routing routing_of(at::TensorList members) {
  return {members[0].contiguous(), members[1].contiguous(), members[2].contiguous(),
          members[3].contiguous()};
}

// The backward pass from the result to the pre-activations. A gradient is wanted if it has a type.
struct MoeDownBackward {
  static constexpr const char* kName = "_moe_down_backward";
  // The gradients of pre_activations, expert_weights, down and down_bias.
  using Results = std::tuple<Tensor, Tensor, Tensor, Tensor>;

  Tensor grad, pre_activations, expert_ids, expert_weights, down;
  OptionalTensor down_bias;
  at::TensorList routing;
  Activation activation;
  bool wants_pre_activations, wants_weights;
  OptionalDtype down_dtype, bias_dtype;
  // Of down's gradient. A compiler may change the strides of `down` itself.
  bool by_columns;

  static MoeDownBackward pack(const Tensor& grad, const Tensor& pre_activations,
                              const Tensor& expert_ids, const Tensor& expert_weights,
                              const Tensor& down, const OptionalTensor& down_bias,
                              at::TensorList routing, std::string_view activation,
                              bool wants_pre_activations, bool wants_weights,
                              OptionalDtype down_dtype, OptionalDtype bias_dtype, bool by_columns) {
    return {grad,
            pre_activations,
            expert_ids,
            expert_weights,
            down,
            down_bias,
            routing,
            parse_activation_of(kName, activation),
            wants_pre_activations,
            wants_weights,
            down_dtype,
            bias_dtype,
            by_columns};
  }

  void check() const;
  Results call() const;
};

// The same, from the pre-activations on.
struct MoeUpBackward {
  static constexpr const char* kName = "_moe_up_backward";
  // The gradients of input, up and up_bias.
  using Results = std::tuple<Tensor, Tensor, Tensor>;

  Tensor grad, input, up;
  at::TensorList routing;
  OptionalDtype input_dtype, up_dtype, bias_dtype;
  bool by_columns;

  static MoeUpBackward pack(const Tensor& grad, const Tensor& input, const Tensor& up,
                            at::TensorList routing, OptionalDtype input_dtype,
                            OptionalDtype up_dtype, OptionalDtype bias_dtype, bool by_columns) {
    return {grad, input, up, routing, input_dtype, up_dtype, bias_dtype, by_columns};
  }

  void check() const;
  Results call() const;
};

// With precision="fp8", of checked arguments. The gradients go to the tensors of `differentiated`,
// and with null, nothing is kept for a backward pass.
Tensor fp8_moe(const MoeArgs& args, const MoeArgs* differentiated);

// The same in differentiable operators. Only the forward pass is rounded.
Tensor fp8_moe_formula(const MoeArgs& args);

}  // namespace torch_ext::ops
