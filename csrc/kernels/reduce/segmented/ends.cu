// What the kernels need to know of a few segments with ends. A library's scan and sort would take
// some twenty launches, and longer than the reduction.
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "kernels/reduce/segmented/partition.cuh"

namespace torch_ext::reduce {
namespace {

constexpr int kScanThreads = 512;
constexpr int kSortThreads = 1024;
constexpr int kSortedPerWarp = 2;
constexpr int kSortedPerBlock = kSortThreads / kWarpSize * kSortedPerWarp;

struct EndsParams {
  Indices starts, ends;
  int count;
  int64_t* out;
};

// Each block adds up the lengths before its own for itself.
__global__ void __launch_bounds__(kScanThreads) offsets_from_ends_kernel(const EndsParams params) {
  using Reduce = cub::BlockReduce<int64_t, kScanThreads>;
  using Scan = cub::BlockScan<int64_t, kScanThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Reduce::TempStorage for_reduce;
  __shared__ Scan::TempStorage for_scan;
  const int first = blockIdx.x * kScanThreads;
  const int segment = first + threadIdx.x;
  const auto length_of = [&](int i, int end) {
    return i < end ? params.ends[i] - params.starts[i] : 0;
  };
  wait_for_previous_kernel();
  int64_t sum = length_of(segment, params.count);
  auto earlier = make_fragment<kFewSegments / kScanThreads>(
      [&](int i) { return length_of(i * kScanThreads + threadIdx.x, first); });
  const int64_t before = Reduce(for_reduce).Sum(earlier.values);
  if (threadIdx.x == 0) sum += before;
  Scan(for_scan).InclusiveSum(sum, sum);
  if (segment == 0) params.out[0] = 0;
  if (segment < params.count) params.out[segment + 1] = sum;
}

// Unless the segments are in order, a warp finds the places of its own by counting those that come
// before each. Where their ends are in order too, that settles the greatest ends.
__global__ void __launch_bounds__(kSortThreads, 1) sort_segments_kernel(const EndsParams params) {
  const auto& [starts, ends, count, out] = params;
  const int first = blockIdx.x * kSortedPerBlock + threadIdx.x / kWarpSize * kSortedPerWarp;
  wait_for_previous_kernel();
  const auto own =
      make_fragment<kSortedPerWarp>([&](int i) { return starts[min(first + i, count - 1)]; });
  const auto is_in_order = [&](const Indices& indices) {
    bool holds = true;
#pragma unroll
    for (int part = 0; part < kFewSegments; part += kSortThreads) {
      const int i = part + threadIdx.x;
      holds &= indices[min(i, count - 1)] <= indices[min(i + 1, count - 1)];
    }
    return holds;
  };
  const bool has_sorted_starts = is_in_order(starts);
  const bool is_monotone = __syncthreads_and(is_in_order(ends) && has_sorted_starts);
  auto places = make_fragment<kSortedPerWarp>([&](int i) { return first + i; });
  if (!is_monotone && !__syncthreads_and(has_sorted_starts)) {
    Fragment<int, kSortedPerWarp> before{};
#pragma unroll 8
    for (int other = lane_id(); other < count; other += kWarpSize) {
      const int64_t start = starts[other];
#pragma unroll
      for (int i = 0; i < kSortedPerWarp; ++i) {
        before[i] += (other < first + i ? start <= own[i] : start < own[i]) ? 1 : 0;
      }
    }
    places = make_fragment<kSortedPerWarp>(
        [&](int i) { return __reduce_add_sync(kAllLanes, before[i]); });
  }
  int place = 0;
#pragma unroll
  for (int i = 0; i < kSortedPerWarp; ++i) place = lane_id() == i ? places[i] : place;
  const int segment = first + lane_id();
  if (lane_id() >= kSortedPerWarp || segment >= count) return;
  const int64_t start = starts[segment];
  const int64_t end = ends[segment];
  out[place] = segment;
  out[count + place] = start;
  out[2 * count + place] = end == start ? 0 : end;
  out[3 * count + place] = is_monotone ? ~end : 0;
}

__global__ void __launch_bounds__(kReduceThreads) greatest_ends_kernel(const EndsParams params) {
  // The longest node's few warps decide the time.
  constexpr int kLoads = 32;
  const int past = warp_index() + 1;
  wait_for_previous_kernel();
  if (past > params.count || params.out[3 * params.count + past - 1] < 0) return;
  const int64_t* ends = params.out + 2 * params.count;
  int64_t greatest = 0;
  for (int first = (past & (past - 1)) + lane_id(); first < past; first += kLoads * kWarpSize) {
    const auto loaded = make_fragment<kLoads>(
        [&](int i) { return first + i * kWarpSize < past ? ends[first + i * kWarpSize] : 0; });
#pragma unroll
    for (int i = 0; i < kLoads; ++i) greatest = max(greatest, loaded[i]);
  }
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    greatest = max(greatest, __shfl_xor_sync(kAllLanes, greatest, distance));
  }
  if (lane_id() == 0) params.out[3 * params.count + past - 1] = greatest;
}

}  // namespace

void offsets_from_ends(const Indices& starts, const Indices& ends, int count, int64_t* offsets,
                       const Context& context) {
  launch(offsets_from_ends_kernel, {std::max(ceil_div(count, kScanThreads), 1), kScanThreads},
         {starts, ends, count, offsets}, context);
}

void index_cover(const Indices& starts, const Indices& ends, int count, int64_t* arrays,
                 const Context& context) {
  const EndsParams params{starts, ends, count, arrays};
  launch(sort_segments_kernel, {ceil_div(count, kSortedPerBlock), kSortThreads}, params, context);
  launch(greatest_ends_kernel, {ceil_div(count * kWarpSize, kReduceThreads), kReduceThreads},
         params, context);
}

}  // namespace torch_ext::reduce
