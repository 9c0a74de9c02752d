// Batched offsets or lengths to flat offsets. A warp takes a batch of lengths, which it adds up.
#include "kernels/reduce/segmented/partition.cuh"

namespace torch_ext::reduce {
namespace {

struct BatchParams {
  BatchedIndices batches;
  // Several warps share a batch of offsets, which need no sum.
  int64_t warps_each, entries_per_warp;
  int64_t* offsets;
};

__global__ void __launch_bounds__(kReduceThreads) flatten_batches_kernel(const BatchParams params) {
  const auto& [all, warps_each, entries_per_warp, offsets] = params;
  const int64_t batch = warp_index() / warps_each;
  const int64_t begin = warp_index() % warps_each * entries_per_warp;
  const int64_t end = min(begin + entries_per_warp, all.count + 1);
  wait_for_previous_kernel();
  if (blockIdx.x == 0 && threadIdx.x == 0) offsets[all.size() - 1] = all.batches * all.rows;
  if (batch >= all.batches) return;
  int64_t carried = 0;
  for (int64_t first = begin + lane_id(); first - lane_id() < end;
       first += kLoadsInFlight * kWarpSize) {
    const auto entries = make_fragment<kLoadsInFlight>([&](int j) {
      return first + j * kWarpSize < end ? all.entry(batch, first + j * kWarpSize) : 0;
    });
#pragma unroll
    for (int j = 0; j < kLoadsInFlight; ++j) {
      const int64_t i = first + j * kWarpSize;
      if (i - lane_id() >= end) break;
      int64_t offset = entries[j];
      if (all.are_lengths) {
        for (int distance = 1; distance < kWarpSize; distance *= 2) {
          const int64_t earlier = __shfl_up_sync(kAllLanes, offset, distance);
          if (lane_id() >= distance) offset += earlier;
        }
        offset += carried;
        carried = __shfl_sync(kAllLanes, offset, kWarpSize - 1);
      }
      TX_DEVICE_CHECK(!all.cover_rows || i != all.count || offset == all.rows,
                      "expected lengths to add up to the number of rows");
      if (i < min(end, all.per_batch()))
        offsets[batch * all.per_batch() + i] = all.flat(batch, offset);
    }
  }
}

}  // namespace

void flatten_batches(const BatchedIndices& batches, int64_t* offsets, const Context& context) {
  const int64_t entries = batches.are_lengths ? batches.count + 1 : kLoadsInFlight * kWarpSize;
  const int64_t warps_each = ceil_div(batches.count + 1, entries);
  const int64_t threads = std::max<int64_t>(batches.batches * warps_each, 1) * kWarpSize;
  launch(flatten_batches_kernel, {ceil_div(threads, kReduceThreads), kReduceThreads},
         BatchParams{batches, warps_each, entries, offsets}, context);
}

}  // namespace torch_ext::reduce
