// What the kernels that read sorted segment ids share.
#pragma once

#include "kernels/reduce/segmented/partition.cuh"

#define TX_CHECK_IDS(condition) \
  TX_DEVICE_CHECK(condition, "segment_ids must be sorted and lie in [0, num_segments)")

namespace torch_ext::reduce {

// By a whole warp: how many ids are less than `id`.
TX_DEVICE int64_t rows_before(const Indices& ids, int64_t all_rows, int64_t id) {
  int64_t low = 0;
  for (int shift = (63 - __clzll(all_rows | 1)) / 5 * 5; shift >= 0; shift -= 5) {
    const int64_t rows = low + (int64_t{lane_id() + 1} << shift);
    const bool is_less = rows <= all_rows && ids[rows - 1] < id;
    low += int64_t{__ffs(~__ballot_sync(kAllLanes, is_less) | 1U << 31) - 1} << shift;
  }
  return low;
}

}  // namespace torch_ext::reduce
