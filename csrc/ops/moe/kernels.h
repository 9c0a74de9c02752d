// The steps of moe that a backend may fuse.
//
// Each of T tokens has k slots, S in all. A slot's place is its number after the stable sort by
// expert, and an expert's places are its group. Slots of another rank sort last, into no group.
#pragma once

#include <torch/library.h>

#include "ops/common/activation.h"

namespace torch_ext::ops {

// Contiguous, of int32.
struct Routing {
  // [E + 1]: where each group starts.
  Tensor offsets;
  // For each place, its slot and its token.
  Tensor slots, tokens;
  // For each slot, its place.
  Tensor places;
};

// Each returns false, having done nothing, if it does not serve the call; the composed step then
// runs, as it does for a null member. They never see empty tensors. Outputs are contiguous and
// freshly allocated, unless said otherwise, and their rows in no group must come out as 0.
struct MoeKernels {
  // expert_ids is a contiguous [T, k], of int32 or int64.
  bool (*route)(const Tensor& expert_ids, const Routing& out);
  // pre_activations is [S, 2I], the gate's half first; its up half need not be written unless
  // keeps_up. hidden is [S, I].
  bool (*hidden_forward)(const Tensor& input, const Routing& routing, const Tensor& up,
                         const OptionalTensor& up_bias, Activation activation, bool keeps_up,
                         const Tensor& pre_activations, const Tensor& hidden);
  // With g = round(grad[token] @ down[expert]) and h the hidden values: pre_activation_grads,
  // [S, 2I], from score * g; scaled_hidden = score * h, [S, I], undefined if not wanted; and
  // score_grads = sum(g * h), [S]. scores and score_grads are by place, in fp32 (fp64 for fp64),
  // and scores is 0 in no group. pre_activations is contiguous and 16-byte aligned.
  bool (*hidden_backward)(const Tensor& grad, const Routing& routing, const Tensor& scores,
                          const Tensor& down, Activation activation, const Tensor& pre_activations,
                          const Tensor& pre_activation_grads, const Tensor& scaled_hidden,
                          const Tensor& score_grads);
  // out[e] = by_place[group e].T @ by_token[tokens of group e]. out is [E, M, N], of the operands'
  // type or fp32, and may be a transposed view. With is_peak, a temporary adds to the pass's peak
  // memory.
  bool (*weight_gradient)(const Tensor& by_place, const Tensor& by_token, const Routing& routing,
                          bool is_peak, const Tensor& out);
};

// Null for meta tensors.
void implement_moe(torch::Library& library, c10::DispatchKey backend, const MoeKernels* kernels);

}  // namespace torch_ext::ops
