// Sorted segment ids to offsets: each change of id writes the offsets of the segments it passes.
#include "kernels/reduce/segmented/partition.cuh"

namespace torch_ext::reduce {
namespace {

struct IdsParams {
  Indices ids;
  int64_t rows, count;
  int64_t* offsets;
};

__global__ void __launch_bounds__(kReduceThreads) offsets_from_ids_kernel(const IdsParams params) {
  const auto& [ids, rows, count, offsets] = params;
  const int64_t thread = int64_t{blockIdx.x} * kReduceThreads + threadIdx.x;
  const int64_t threads = int64_t{gridDim.x} * kReduceThreads;
  wait_for_previous_kernel();

  // Padding at either end can be most of the segments, so the whole grid writes it.
  const int64_t first_id = rows > 0 ? ids[0] : count;
  const int64_t last_id = rows > 0 ? ids[rows - 1] : count;
  TX_DEVICE_CHECK(rows == 0 || (0 <= first_id && first_id <= last_id && last_id < count),
                  "segment_ids must be sorted and lie in [0, num_segments)");
  for (int64_t s = thread; s <= first_id; s += threads) offsets[s] = 0;
  for (int64_t s = last_id + 1 + thread; s <= count; s += threads) offsets[s] = rows;

  for (int64_t row = 1 + thread; row - lane_id() < rows; row += threads) {
    const int64_t previous = ids[min(row, rows) - 1];
    const int64_t id = ids[min(row, rows - 1)];
    TX_DEVICE_CHECK(0 <= previous && previous <= id && id < count,
                    "segment_ids must be sorted and lie in [0, num_segments)");
    const bool is_far = id - previous > kLoadsInFlight;
    for (int64_t s = previous + 1; s <= id && !is_far; ++s) offsets[s] = row;
    for (unsigned far = __ballot_sync(kAllLanes, is_far); far != 0; far &= far - 1) {
      const int source = __ffs(far) - 1;
      const int64_t end = __shfl_sync(kAllLanes, id, source);
      for (int64_t s = __shfl_sync(kAllLanes, previous, source) + 1 + lane_id(); s <= end;
           s += kWarpSize) {
        offsets[s] = row - lane_id() + source;
      }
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
