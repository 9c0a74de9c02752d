// The parts of the kernel that can be exchanged. The fourth, Epilogue, is in core/epilogue.cuh.
#pragma once

#include "kernels/core/epilogue.cuh"
#include "kernels/gemm/hopper/k_loop.cuh"

namespace torch_ext::gemm::hopper {

// Decides which tile is next. One thread of each block runs it.
template <class S>
concept Scheduler = requires(S scheduler, const typename S::Params& params) {
  S(params);
  // Whether its tiles may end within the result, and name a group in origin.outer.
  {bool{S::kGrouped}};
  // These two run side by side before the block's first barrier. What they leave for the others
  // goes into shared::kScheduler.
  S::set_up(params);
  { scheduler.first() } -> std::same_as<WorkTile>;
  // When the loads start of a tile that reports it. The previous kernel has ended by then.
  scheduler.on_start();
  // Until it has given a last tile, which may be empty.
  { scheduler.next() } -> std::same_as<WorkTile>;
};

// Brings a tile's operands into the stages. One thread of each producer warp may take part, and
// that of the first loader must.
template <class P>
concept Producer = requires(const P producer, const typename P::Params& params,
                            const BlockParams& block, const WorkTile& tile, StageWriter& stages,
                            int warp, void (*before_loading)()) {
  // By all warps, before the block's first barrier.
  P::prefetch(params, warp);
  { P::takes_part(params, warp) } -> std::same_as<bool>;
  // By the whole warp.
  P(params, block, warp);
  // Acquires and fills one stage for each k block. It calls back before it reads global memory.
  producer.load(tile, stages, before_loading);
};

// One whose warp runs a loop of its own for an operand in segments. The plain loop limits every
// small tile, and so pays nothing for them.
template <class P>
concept TakesSegments = Producer<typename P::InSegments> &&
    requires(const typename P::Params& params, int warp) {
  { P::has_segments(params, warp) } -> std::same_as<bool>;
};

// One whose other warps, which have not taken part, may load with all of their threads.
template <class P>
concept CopiesByWarp = requires(const typename P::Params& params, const BlockParams& block,
                                const WorkTile& tile, StageWriter& stages, int warp) {
  { P::copies(params) } -> std::same_as<bool>;
  P::copier(params, block, warp).load(tile, stages);
};

// Multiplies one consumer's part of a tile out of the stages.
template <class L>
concept MainLoop = requires(Accumulators<L::kShape.rows, L::kShape.cols>& accumulators,
                            const BlockParams& block, Pipeline& pipeline, int number,
                            const Turn<L::kLag>& turn) {
  { traits_of(L::kMath) } -> std::same_as<MathTraits>;
  // Each producer thread keeps so many, and the consumers get the rest.
  {int{L::kProducerRegisters}};
  // Takes the consumer's first row and the count of k blocks. It releases each stage.
  L::multiply(accumulators, block, pipeline, number, number, turn);
}
// By a converter warp: takes the offset of b in shared memory, and the box to rewrite.
&&(!traits_of(L::kMath).converts ||
   requires(const BlockParams& block, int number) { L::convert(block, number, number); })
    // By the last producer warp, which brings the scales. It takes the scheduler's kGrouped.
    && (!traits_of(L::kMath).has_scales() || requires { typename L::template Copier<false>; });

// One that also takes tiles that are narrower than its accumulators.
template <class L>
concept Narrows = L::kNarrows;

}  // namespace torch_ext::gemm::hopper
