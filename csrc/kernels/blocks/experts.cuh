// Runs a grouped product with a step of the gated MLP in its epilogue.
#pragma once

#include "kernels/blocks/experts.h"
#include "kernels/blocks/hidden.cuh"
#include "kernels/gemm/hopper/grouped.cuh"

namespace torch_ext::blocks {

constexpr bool expert_tile(Math math, gemm::ConsumerShape shape) {
  return gemm::block_tile(math, shape) && shape.may_gather();
}

// Where the two halves of [places, 2 * inner] begin.
struct Halves {
  char *gate, *up;

  Halves(void* matrix, unsigned half_bytes)
      : gate(static_cast<char*>(matrix)), up(gate + half_bytes) {}
};

template <class Steps>
void run_experts(gemm::Problem problem, const gemm::Groups& groups, Activation activation,
                 PassTensors tensors, const gemm::Forced& forced, Context& context) {
  namespace hopper = gemm::hopper;
  const DType dtype = problem.a.view.dtype;
  tensors.rows = static_cast<int>(problem.size.row);
  tensors.cols = static_cast<int>(problem.size.col);
  problem.output.out = {.dtype = dtype};
  hopper::orient_for_groups(problem, groups);
  gemm::Shape shape = with_step<typename Steps::template Gated<void>, Steps::kIsForward>(
      in_whole_tiles(hopper::grouped_shape(problem, groups, context)));
  shape.has_tile = expert_tile;
  const gemm::Plan plan = gemm::choose_plan(shape, forced);
  const hopper::WithEpilogue<hopper::GroupedParams, HiddenParams> params{
      hopper::prepare_grouped(problem, groups, plan, context), {tensors, activation, true}};
  visit_floating(dtype, [&]<class T>(Type<T>) {
    if constexpr (Float16<T>) {
      hopper::launch_grouped<HiddenEpilogue<T, Steps>, kMathOf<T>, expert_tile>(plan.consumer,
                                                                                params, context);
    }
  });
}

}  // namespace torch_ext::blocks
