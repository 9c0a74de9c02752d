// The kernel for a dense product: which policies it takes, for each math and tile.
#pragma once

#include <tuple>

#include "kernels/gemm/hopper/dense_scheduler.cuh"
#include "kernels/gemm/hopper/fp32_loop.cuh"
#include "kernels/gemm/hopper/half_loop.cuh"
#include "kernels/gemm/hopper/kernel.cuh"
#include "kernels/gemm/hopper/tf32_loop.cuh"
#include "kernels/gemm/hopper/tma_producer.cuh"

namespace torch_ext::gemm::hopper {

// In fp8_loop.cuh, which only the few files with such kernels include.
template <int kRows, int kCols>
struct Fp8Loop;

template <Math kMath, int kRows, int kCols, int kLeastCols>
using LoopFor = std::tuple_element_t<
    static_cast<size_t>(kMath),
    std::tuple<HalfLoop<Math::Fp16, kRows, kCols, kLeastCols>,
               HalfLoop<Math::Bf16, kRows, kCols, kLeastCols>, Tf32Loop<kRows, kCols>,
               Fp32Loop<kRows, kCols>, Fp8Loop<kRows, kCols>>>;

// Of the tiles that run in a kernel with these accumulators. More than it has, if there is none.
constexpr int least_cols(ConsumerShape kernel, Math math, TileFilter has_tile) {
  int least = kernel.cols + 1;
  for (const ConsumerShape shape : kConsumerShapes) {
    if (shape.suits(math) && has_tile(math, shape) && shape.widest_in_kernel(math) == kernel) {
      least = std::min(least, shape.cols);
    }
  }
  return least;
}

template <Producer P, Epilogue E, Math kMath, TileFilter kHasTile, Scheduler S = DenseScheduler,
          size_t kIndex = 0, class Params>
void launch_tile(ConsumerShape shape, const Params& params, const Context& context) {
  constexpr ConsumerShape kShape = kConsumerShapes[kIndex];
  if constexpr (constexpr int kLeast = least_cols(kShape, kMath, kHasTile); kLeast <= kShape.cols) {
    using Loop = LoopFor<kMath, kShape.rows, kShape.cols, kLeast>;
    static_assert(Loop::kMath == kMath && !(Narrows<Loop> && HasOwnParams<E>));
    if (shape.widest_in_kernel(kMath) == kShape && shape.cols >= kLeast) {
      return launch_gemm<S, P, Loop, E>(params, params.scheduler.workers.value(), context);
    }
  }
  if constexpr (kIndex + 1 < kConsumerShapes.size()) {
    launch_tile<P, E, kMath, kHasTile, S, kIndex + 1>(shape, params, context);
  } else {
    throw std::logic_error("gemm: no kernel has this tile");
  }
}

}  // namespace torch_ext::gemm::hopper
