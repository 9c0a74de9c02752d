// The one block that reads a grouped product's offsets, and leaves its scheduler a table of them.
#include <cub/block/block_scan.cuh>

#include "kernels/gemm/groups.cuh"
#include "kernels/gemm/hopper/grouped.h"

namespace torch_ext::gemm::hopper {
namespace {

constexpr int kCutThreads = 256;

struct CutParams {
  Groups groups;
  GroupSchedule schedule;
  int tile_rows;
};

// Groups -1 and `count` are the rows before the first offset and after the last.
TX_DEVICE Span span_of(const Groups& groups, int64_t group) {
  if (group > groups.count) return {};
  const int64_t begin = group < 0 ? 0 : groups.offsets[group];
  const int64_t end = group < groups.count ? groups.offsets[group + 1] : groups.length;
  check_group(groups, begin, end);
  const bool is_group = reduce::is_within(group, groups.count) && begin < end;
  return {static_cast<int>(begin), static_cast<int>(end),
          is_group ? static_cast<int>(group) : Span::kNoGroup};
}

// Returns how many rows of a cluster's tiles there are.
TX_DEVICE int cut_rows(const CutParams& params) {
  using Scan = cub::BlockScan<int, kCutThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan;
  __shared__ Span spans[kCutThreads];
  __shared__ int firsts[kCutThreads];
  const int cluster_rows = params.schedule.order.cluster.rows;
  const int height = params.tile_rows * cluster_rows;
  int written = 0;
  for (int64_t first_group = -1; first_group <= params.groups.count; first_group += kCutThreads) {
    const Span own = span_of(params.groups, first_group + threadIdx.x);
    // No thread writes before all have passed their checks.
    __syncthreads();
    spans[threadIdx.x] = own;
    int count;
    Scan(scan).ExclusiveSum(ceil_div(own.end - own.begin, height) * cluster_rows,
                            firsts[threadIdx.x], count);
    __syncthreads();
    for (int tile = threadIdx.x; tile < count; tile += kCutThreads) {
      const int holder =
          reduce::count_leading(kCutThreads, [&](int i) { return firsts[i] <= tile; }) - 1;
      Span span = spans[holder];
      span.begin += (tile - firsts[holder]) * params.tile_rows;
      params.schedule.spans[written + tile] = span;
    }
    written += count;
  }
  return written / cluster_rows;
}

// Where each worker has few tiles, a long one must not start last. Else the groups stay in order,
// which mixes the short ones, whose stores are their limit, with the long ones.
TX_DEVICE void cut_sum(const Groups& groups, const GroupSchedule& schedule) {
  constexpr int kFewTiles = 16;
  __shared__ int lengths[kCutThreads];
  const bool sorts = groups.count <= kCutThreads && schedule.items / schedule.workers < kFewTiles;
  for (int64_t first = 0; first < groups.count; first += kCutThreads) {
    const int64_t group = first + threadIdx.x;
    Span span = span_of(groups, group);
    span.matrix = static_cast<int>(group);
    int64_t place = group;
    if (sorts) {
      const int length = lengths[threadIdx.x] = span.end - span.begin;
      __syncthreads();
      place = 0;
      for (int other = 0; other < groups.count; ++other) {
        place += lengths[other] > length || (lengths[other] == length && other < group);
      }
    }
    if (group < groups.count) schedule.spans[place] = span;
  }
}

__global__ void __launch_bounds__(kCutThreads)
    cut_groups_kernel(const __grid_constant__ CutParams params) {
  const Groups& groups = params.groups;
  const GroupSchedule& schedule = params.schedule;
  TileOrder order = schedule.order;
  int items = schedule.items;
  wait_for_previous_kernel();
  if (groups.cut_sum) {
    cut_sum(groups, schedule);
  } else {
    const int rows = cut_rows(params);
    order.set_rows(rows);
    items = rows * order.cols;
  }
  if (threadIdx.x != 0) return;
  if (schedule.counter != nullptr) *schedule.counter = 0;
  *schedule.count = {items, schedule.count_claims(items), order.full_bands, order.last_band_rows};
}

}  // namespace

void cut_groups(const Groups& groups, const GroupSchedule& schedule, int tile_rows,
                const Context& context) {
  launch(cut_groups_kernel, {1, kCutThreads}, {groups, schedule, tile_rows}, context);
}

}  // namespace torch_ext::gemm::hopper
