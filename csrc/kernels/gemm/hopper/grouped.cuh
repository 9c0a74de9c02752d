// The kernel for a grouped product: which policies it takes.
#pragma once

#include "kernels/gemm/hopper/dense.cuh"
#include "kernels/gemm/hopper/group_producer.cuh"
#include "kernels/gemm/hopper/group_scheduler.cuh"

namespace torch_ext::gemm::hopper {

template <Epilogue E, Math kMath, TileFilter kHasTile, class Params>
void launch_grouped(ConsumerShape shape, const Params& params, const Context& context) {
  launch_tile<GroupProducer<kMath>, E, kMath, kHasTile, GroupScheduler<kMath>>(shape, params,
                                                                               context);
}

}  // namespace torch_ext::gemm::hopper
