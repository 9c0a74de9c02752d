// The parts of moe in differentiable operators.
#pragma once

#include "ops/moe/kernels.h"

namespace torch_ext::ops {

// Ids are compared in fp32.
inline constexpr int64_t kMaxExperts = int64_t{1} << 24;

Routing sort_slots(const Tensor& expert_ids, const c10::SymInt& experts);

// By slot, [S], in the type that `dtype` is computed in, and 0 for a slot of another rank.
Tensor own_weights(const Tensor& expert_weights, const Tensor& expert_ids,
                   const c10::SymInt& experts, at::ScalarType dtype);

// From the input to the pre-activations, and from those to the result.
Tensor moe_up_formula(const Tensor& input, const Routing& routing, const Tensor& up,
                      const OptionalTensor& up_bias);
Tensor moe_down_formula(const Tensor& pre_activations, const Routing& routing,
                        const Tensor& expert_ids, const Tensor& expert_weights, const Tensor& down,
                        const OptionalTensor& down_bias, Activation activation);
// The last step of that, from the hidden values.
Tensor moe_sum_formula(const Tensor& hidden, const Routing& routing, const Tensor& expert_ids,
                       const Tensor& expert_weights, const Tensor& down,
                       const OptionalTensor& down_bias);

}  // namespace torch_ext::ops
