// Sorted segment ids to offsets. Each change of id writes the offsets of the segments it passes,
// but for whole spans of empty ones, which have a warp each.
#include "kernels/reduce/segmented/ids.cuh"

namespace torch_ext::reduce {
namespace {

constexpr int kSpan = 1024;

struct IdsParams {
  Indices ids;
  int64_t rows, count;
  int64_t* offsets;
};

TX_DEVICE void fill_by_warp(int64_t* offsets, int64_t begin, int64_t end, int64_t row) {
  for (int64_t s = begin + lane_id(); s < end; s += kWarpSize) offsets[s] = row;
}

__global__ void __launch_bounds__(kReduceThreads) offsets_from_ids_kernel(const IdsParams params) {
  const auto& [ids, rows, count, offsets] = params;
  const int64_t thread = int64_t{blockIdx.x} * kReduceThreads + threadIdx.x;
  const int64_t threads = int64_t{gridDim.x} * kReduceThreads;
  wait_for_previous_kernel();

  for (int64_t s = thread / kWarpSize * kSpan; s + kSpan <= count + 1;
       s += threads / kWarpSize * kSpan) {
    const int64_t row = rows_before(ids, rows, s);
    if (row == rows || ids[row] >= s + kSpan - 1) fill_by_warp(offsets, s, s + kSpan, row);
  }

  // One row past the last ends the segments that are left.
  for (int64_t row = thread; row - lane_id() <= rows; row += threads) {
    const int64_t previous = row == 0 ? -1 : row <= rows ? ids[row - 1] : count;
    const int64_t id = row < rows ? ids[row] : count;
    TX_CHECK_IDS(-1 <= previous && previous <= id && (row >= rows || is_within(id, count)));
    const bool is_far = id - previous > kLoadsInFlight;
    for (int64_t s = previous + 1; s <= id && !is_far; ++s) offsets[s] = row;
    for (unsigned far = __ballot_sync(kAllLanes, is_far); far != 0; far &= far - 1) {
      const int source = __ffs(far) - 1;
      const int64_t begin = __shfl_sync(kAllLanes, previous, source) + 1;
      const int64_t end = __shfl_sync(kAllLanes, id, source) + 1;
      const int64_t spans_begin = min(round_up(begin, kSpan), end);
      fill_by_warp(offsets, begin, spans_begin, row - lane_id() + source);
      fill_by_warp(offsets, max(end / kSpan * kSpan, spans_begin), end, row - lane_id() + source);
    }
  }
}

}  // namespace

void offsets_from_ids(const Indices& ids, int64_t rows, int64_t count, int64_t* offsets,
                      const Context& context) {
  const int64_t blocks = std::min<int64_t>(ceil_div(std::max(rows, count) + 1, kReduceThreads),
                                           context.sm_count() * policy_for(context).blocks_per_sm);
  launch(offsets_from_ids_kernel, {blocks, kReduceThreads}, IdsParams{ids, rows, count, offsets},
         context);
}

}  // namespace torch_ext::reduce
