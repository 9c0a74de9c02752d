// The routing of a mixture of experts.
#pragma once

#include "kernels/core/context.h"
#include "kernels/reduce/indices.h"

namespace torch_ext::blocks {

// A slot is one of a token's choices, and its place is its number after a stable sort by expert.
// Slots whose id is no expert's come last.
struct Routing {
  reduce::Indices ids;
  int64_t slots, slots_per_token, experts;
  int32_t* offsets;
  int32_t* slot_of_place;
  int32_t* token_of_place;
  int32_t* place_of_slot;
};

void route(const Routing& routing, Context& context);

}  // namespace torch_ext::blocks
