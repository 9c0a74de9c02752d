// Each of T tokens has k slots, S in all. A slot's place is its number after the stable sort by
// expert, and an expert's places are its group. Slots of another rank sort last, into no group.
#pragma once

#include "ops/common/arguments.h"

namespace torch_ext::ops {

// Contiguous, of int32.
struct Routing {
  // [E + 1]: where each group starts.
  Tensor offsets;
  // For each place, its slot and its token.
  Tensor slots, tokens;
  // For each slot, its place.
  Tensor places;

  static Routing of(at::TensorList members) {
    return {members[0].contiguous(), members[1].contiguous(), members[2].contiguous(),
            members[3].contiguous()};
  }
  variable_list members() const { return {offsets, slots, tokens, places}; }
};

// Gives the members of the routing.
struct Route {
  static constexpr const char* kName = "_moe_route";
  Tensor expert_ids;  // [T, k]
  c10::SymInt experts;

  static auto fields(auto& x) { return std::tie(x.expert_ids, x.experts); }

  variable_list run() const;
};

// In operators that torch.func can batch.
Routing sort_slots(const Tensor& expert_ids, const c10::SymInt& experts);

// Of contiguous ids, for at least one slot and one expert.
void route_cuda(const Tensor& expert_ids, const Routing& out);

// By slot, [S], in the type that `dtype` is computed in, and 0 for a slot of another rank.
Tensor own_weights(const Tensor& expert_weights, const Tensor& expert_ids,
                   const c10::SymInt& experts, at::ScalarType dtype);

}  // namespace torch_ext::ops
