// The scheduler of a grouped product: the dense one, over a table that the kernel before has made.
//
// In its tiles, origin.outer is the group, or Span::kNoGroup where the product counts as 0. k_begin
// and k_first count values: the k blocks start at k_first, and all before k_begin is 0. TMA's
// coordinate is their difference.
#pragma once

#include "kernels/core/launch.cuh"
#include "kernels/gemm/hopper/dense_scheduler.cuh"
#include "kernels/gemm/hopper/grouped.h"

namespace torch_ext::gemm::hopper {

template <Math kMath>
class GroupScheduler : public ClaimScheduler<GroupSchedule> {
 public:
  static constexpr bool kGrouped = true;

  using ClaimScheduler::ClaimScheduler;

  TX_DEVICE WorkTile first() const {
    wait_for_previous_kernel();
    if (schedule_.order.cluster.index_of(blockIdx.x) >= schedule_.count->items)
      return {.is_last = 1};
    return in_group(ClaimScheduler::first());
  }

  TX_DEVICE WorkTile next() { return in_group(ClaimScheduler::next()); }

 private:
  // The k blocks are those of the scales. pack_fp8 has moved each group apart, between zeros.
  TX_DEVICE WorkTile in_whole_blocks(WorkTile tile, const Span& span) const {
    const bool is_empty = span.group == Span::kNoGroup;
    tile.k_first = is_empty ? -kScaleBlock : span.begin / kScaleBlock * kScaleBlock;
    tile.k_blocks = is_empty ? 1 : ceil_div(span.end - tile.k_first, kScaleBlock);
    tile.k_begin = is_empty || schedule_.on_blocks ? 0 : -span.group * kScaleBlock;
    return tile;
  }

  TX_DEVICE WorkTile in_group(WorkTile tile) const {
    constexpr int kBlockK = block_k(kMath);
    if (!tile) return tile;
    const Span span = schedule_.spans[schedule_.cuts_sum ? tile.origin.inner : tile.origin.row];
    tile.origin.outer = span.group;
    if (schedule_.cuts_sum) {
      tile.origin.inner = span.matrix;
      if constexpr (traits_of(kMath).has_scales()) return in_whole_blocks(tile, span);
      // The last k block ends where the group does.
      tile.k_blocks = max(ceil_div(span.end - span.begin, kBlockK), 1);
      tile.k_begin = span.begin;
      tile.k_first = span.end - tile.k_blocks * kBlockK;
      return tile;
    }
    tile.origin.row = span.begin;
    tile.row_end = span.end;
    if (span.group == Span::kNoGroup) {
      // One k block past the end, which reads as zeros.
      tile.k_first = tile.k_blocks * kBlockK;
      tile.k_blocks = 1;
    }
    return tile;
  }
};

}  // namespace torch_ext::gemm::hopper
