#pragma once

#include "kernels/gemm/hopper/params.h"
#include "kernels/gemm/problem.h"

namespace torch_ext::gemm::hopper {

// For operands of up to 32 bits.
Math math_of(const Problem& problem);

// The same before and after the operands are packed.
Shape shape_of(Problem problem, int split_k, const Context& context);

enum class Addresses : uint8_t { Ignored, Heeded };

// With what an unaligned operand costs, for a product that `run` takes.
Shape plain_shape_of(const Problem& problem, int split_k, const Context& context,
                     Addresses addresses = Addresses::Ignored);

// Whether `run` first copies an operand.
bool packs(const Problem& problem, const Plan& plan);

// All but the schedule, for a problem whose operands are packed, and swapped if the plan is.
DenseParams make_params(const Problem& problem, const Plan& plan, const Context& context);

Schedule with_counter(Schedule schedule, const Context& context);

// Completes the parameters for each launch that the plan takes, and calls back.
template <class Launch>
void for_each_launch(DenseParams& params, const Coord& size, int k_blocks, const Plan& plan,
                     Context& context, Launch launch) {
  const auto schedules = make_schedules(plan, size, k_blocks, context.sm_count());
  // The first round is the largest.
  const Schedule& first = schedules.front();
  params.block.cluster_slices = first.cluster_slices;
  if (first.has_partials()) {
    params.result.partials =
        context.allocate_array<float>(first.partial(first.slots(), 0) * first.partial_floats());
  }
  for (const Schedule& schedule : schedules) {
    params.scheduler = with_counter(schedule, context);
    launch();
  }
}

// Runs a problem with operands of up to 32 bits and k > 0, where the target is Wgmma.
void run(const Problem& problem, const Plan& plan, Context& context);

}  // namespace torch_ext::gemm::hopper
