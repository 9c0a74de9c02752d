// The routing of a mixture of experts, and its products that have the gate in their epilogue.
#pragma once

#include "kernels/gemm/groups.h"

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

// The product's rows are places. They are of 16 bits, and a whole number of cache lines long.
struct ExpertHidden {
  Activation activation;
  // Of the product's size.
  void* hidden;
  // Twice as wide, with the gate's half first.
  void* pre_activations;
  void* pre_activation_grads;
};

// The product is the up half of the pre-activations, and is stored if `keeps_up`. Reads the gate's.
void experts_forward(const gemm::Problem& product, const gemm::Groups& groups,
                     const ExpertHidden& hidden, bool keeps_up, const gemm::Forced& forced,
                     Context& context);

// The product times its row's score is the gradient of the hidden values. Unless `hidden` is null,
// it gets those values times the score.
void experts_backward(const gemm::Problem& product, const gemm::Groups& groups,
                      const ExpertHidden& hidden, const float* scores, float* score_grads,
                      const gemm::Forced& forced, Context& context);

}  // namespace torch_ext::blocks
