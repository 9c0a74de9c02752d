// What the kernels need to know of a few segments with ends. A library's scan and sort would take
// some twenty launches, and longer than the reduction.
#include <cub/block/block_scan.cuh>

#include "kernels/reduce/segmented/partition.cuh"

namespace torch_ext::reduce {
namespace {

constexpr int kScanThreads = 1024;

struct EndsParams {
  Indices starts, ends;
  int count;
  int64_t* out;
};

__global__ void __launch_bounds__(kScanThreads) offsets_from_ends_kernel(const EndsParams params) {
  constexpr int kEach = kFewSegments / kScanThreads;
  using Scan = cub::BlockScan<int64_t, kScanThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage memory;
  const int first = threadIdx.x * kEach;
  wait_for_previous_kernel();
  auto sums = make_fragment<kEach>([&](int i) {
    return first + i < params.count ? params.ends[first + i] - params.starts[first + i] : 0;
  });
  Scan(memory).InclusiveSum(sums.values, sums.values);
  if (first == 0) params.out[0] = 0;
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (first + i < params.count) params.out[first + i + 1] = sums[i];
  }
}

// A warp finds a segment's place by counting those that come before it.
__global__ void __launch_bounds__(kReduceThreads) sort_segments_kernel(const EndsParams params) {
  const auto& [starts, ends, count, out] = params;
  const int segment = warp_index();
  wait_for_previous_kernel();
  if (segment >= count) return;
  const int64_t start = starts[segment];
  int before = 0;
#pragma unroll 8
  for (int other = lane_id(); other < count; other += kWarpSize) {
    before += (other < segment ? starts[other] <= start : starts[other] < start) ? 1 : 0;
  }
  const int place = __reduce_add_sync(kAllLanes, before);
  if (lane_id() != 0) return;
  out[place] = segment;
  out[count + place] = start;
  out[2 * count + place] = ends[segment] == start ? 0 : ends[segment];
}

__global__ void __launch_bounds__(kReduceThreads) greatest_ends_kernel(const EndsParams params) {
  const int past = warp_index() + 1;
  wait_for_previous_kernel();
  if (past > params.count) return;
  int64_t greatest = 0;
#pragma unroll 8
  for (int i = (past & (past - 1)) + lane_id(); i < past; i += kWarpSize) {
    greatest = max(greatest, params.out[2 * params.count + i]);
  }
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    greatest = max(greatest, __shfl_xor_sync(kAllLanes, greatest, distance));
  }
  if (lane_id() == 0) params.out[3 * params.count + past - 1] = greatest;
}

}  // namespace

void offsets_from_ends(const Indices& starts, const Indices& ends, int count, int64_t* offsets,
                       const Context& context) {
  launch(offsets_from_ends_kernel, {1, kScanThreads}, {starts, ends, count, offsets}, context);
}

void index_cover(const Indices& starts, const Indices& ends, int count, int64_t* arrays,
                 const Context& context) {
  for (const auto kernel : {sort_segments_kernel, greatest_ends_kernel}) {
    launch(kernel, {ceil_div(count * kWarpSize, kReduceThreads), kReduceThreads},
           {starts, ends, count, arrays}, context);
  }
}

}  // namespace torch_ext::reduce
