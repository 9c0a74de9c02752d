// Checks a kept grouping against the edges, and sorts them again if they differ. Only the device
// learns which, so this is one cooperative kernel around CUB's block primitives, not its device
// sort. The sort is a stable one by digits, from the lowest.
#include <cooperative_groups.h>

#include <bit>
#include <cub/block/block_radix_rank.cuh>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "kernels/core/fragment.cuh"
#include "kernels/core/launch.cuh"
#include "kernels/reduce/edges/kernels.h"

namespace torch_ext::reduce {
namespace {

constexpr int kThreads = 512;
constexpr int kBlocksPerSm = 2;
constexpr int kItems = 8;
constexpr int kTile = kThreads * kItems;
constexpr int kDigitBits = 8;
constexpr int kDigits = 1 << kDigitBits;

// An edge's group in the high half, and its number in the low one.
using Entry = uint64_t;

struct RegroupParams {
  Unsorted unsorted;
  GroupingArrays kept;
  int passes;
  // An entry for each edge. The passes alternate between these and the kept arrays, and end here.
  Entry* sorted;
  // For each block: its part of the fingerprint, and its count of each digit.
  uint64_t* parts;
  int* counts;
};

using Rank = cub::BlockRadixRankMatch<kThreads, kDigitBits, false>;
using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
using Reduce = cub::BlockReduce<uint64_t, kThreads>;

struct Shared {
  union {
    Rank::TempStorage rank;
    Scan::TempStorage scan;
    Reduce::TempStorage reduce;
    Entry ranked[kTile];
  };
  // For each digit: where the block's next entry goes, and where the tile's first one is ranked.
  int next[kDigits];
  int first_rank[kDigits + 1];
};

struct DigitAt {
  int shift;

  TX_DEVICE uint32_t Digit(Entry entry) const { return entry >> shift & (kDigits - 1); }
};

TX_DEVICE void sync_grid() { cooperative_groups::this_grid().sync(); }

template <class Visit>
TX_DEVICE void for_each_in_grid(int64_t size, Visit visit) {
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < size; i += gridDim.x * kThreads)
    visit(i);
}

// This thread's part of the fingerprint.
TX_DEVICE uint64_t sum_terms(const Indices& indices, int64_t size, int64_t first_place) {
  const auto sum_as = [&](const auto* entries) {
    uint64_t sum = 0;
    for (int64_t first = int64_t{blockIdx.x} * kTile + threadIdx.x; first < size;
         first += gridDim.x * kTile) {
      const auto loaded = make_fragment<kItems>(
          [&](int i) { return entries[min(first + i * kThreads, size - 1)]; });
#pragma unroll
      for (int i = 0; i < kItems; ++i) {
        const int64_t at = first + i * kThreads;
        sum += at < size ? Unsorted::term(first_place + at, loaded[i]) : 0;
      }
    }
    return sum;
  };
  return indices.dtype == DType::Int64 ? sum_as(static_cast<const int64_t*>(indices.data))
                                       : sum_as(static_cast<const int32_t*>(indices.data));
}

// Valid in thread 0.
TX_DEVICE uint64_t take_fingerprint(const RegroupParams& params, Shared& shared) {
  const Unsorted& unsorted = params.unsorted;
  const uint64_t part =
      Reduce(shared.reduce)
          .Sum(sum_terms(unsorted.keys, unsorted.edges, 0) +
               sum_terms(unsorted.partners, unsorted.partner_entries(), unsorted.edges));
  if (threadIdx.x == 0) params.parts[blockIdx.x] = part;
  sync_grid();
  uint64_t sum = 0;
  for (int block = threadIdx.x; block < gridDim.x; block += kThreads) sum += params.parts[block];
  return unsorted.salt + Reduce(shared.reduce).Sum(sum);
}

// Each block takes a run of whole tiles, in order.
TX_DEVICE void sort_by_digit(const RegroupParams& params, DigitAt digit, const Entry* from,
                             Entry* to, Shared& shared) {
  const int64_t edges = params.unsorted.edges;
  const int64_t run = round_up(ceil_div(edges, gridDim.x), kTile);
  const int64_t begin = min(blockIdx.x * run, edges);
  const int64_t end = min(begin + run, edges);
  const bool has_digit = threadIdx.x < kDigits;
  // In the order that Rank keeps among equals. The padding is ranked last.
  const auto load_tile = [&](int64_t tile) {
    const int64_t first = tile + threadIdx.x / kWarpSize * kWarpSize * kItems + lane_id();
    return make_fragment<kItems>([&](int i) {
      return first + i * kWarpSize < end ? from[first + i * kWarpSize] : ~Entry{0};
    });
  };

  if (has_digit) shared.next[threadIdx.x] = 0;
  __syncthreads();
  for (int64_t tile = begin; tile < end; tile += kTile) {
    const auto entries = load_tile(tile);
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (entries[i] != ~Entry{0}) atomicAdd(&shared.next[digit.Digit(entries[i])], 1);
    }
  }
  __syncthreads();
  if (has_digit) params.counts[blockIdx.x * kDigits + threadIdx.x] = shared.next[threadIdx.x];
  sync_grid();

  int total = 0;
  int before = 0;
#pragma unroll 16
  for (int block = 0; block < (has_digit ? gridDim.x : 0); ++block) {
    const int count = params.counts[block * kDigits + threadIdx.x];
    total += count;
    before += block < blockIdx.x ? count : 0;
  }
  Scan(shared.scan).ExclusiveSum(total, total);
  if (has_digit) shared.next[threadIdx.x] = total + before;

  for (int64_t tile = begin; tile < end; tile += kTile) {
    auto entries = load_tile(tile);
    int ranks[kItems];
    int first_rank[1];
    __syncthreads();
    Rank(shared.rank).RankKeys(entries.values, ranks, digit, first_rank);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kItems; ++i) shared.ranked[ranks[i]] = entries[i];
    if (threadIdx.x <= kDigits) shared.first_rank[threadIdx.x] = has_digit ? first_rank[0] : kTile;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      const int rank = i * kThreads + threadIdx.x;
      const Entry entry = shared.ranked[rank];
      const uint32_t own = digit.Digit(entry);
      if (tile + rank < end) to[int64_t{shared.next[own]} + rank - shared.first_rank[own]] = entry;
    }
    __syncthreads();
    if (has_digit && tile + kTile < end)
      shared.next[threadIdx.x] += shared.first_rank[threadIdx.x + 1] - first_rank[0];
  }
  sync_grid();
}

TX_DEVICE void write_grouping(const RegroupParams& params) {
  const auto& [unsorted, kept, passes, sorted, parts, counts] = params;
  const auto edge_at = [&](int64_t place) { return static_cast<int32_t>(sorted[place]); };
  if (unsorted.kind != Partners::None) {
    // Found in the edges' own order, where neighbours search alike, and only then permuted.
    for_each_in_grid(unsorted.edges, [&](int64_t e) { kept.edge[e] = unsorted.partner_of(e); });
    sync_grid();
    for_each_in_grid(unsorted.edges, [&](int64_t i) { kept.partner[i] = kept.edge[edge_at(i)]; });
    sync_grid();
  }
  for_each_in_grid(unsorted.edges, [&](int64_t i) { kept.edge[i] = edge_at(i); });
  for_each_in_grid(unsorted.groups + 1, [&](int64_t group) {
    kept.offsets[group] =
        count_leading(unsorted.edges, [&](int64_t i) { return sorted[i] >> 32 < group; });
  });
}

__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    regroup_kernel(const __grid_constant__ RegroupParams params) {
  __shared__ Shared shared;
  const Unsorted& unsorted = params.unsorted;
  GroupingHeader header{};
  if (params.kept.header != nullptr) {
    const GroupingHeader before = *params.kept.header;
    header = {take_fingerprint(params, shared), before.sorts + 1};
    if (__syncthreads_or(threadIdx.x == 0 && header.fingerprint == before.fingerprint)) return;
  }

  Entry* const borrowed = reinterpret_cast<Entry*>(params.kept.edge);
  const auto before_last = [&](int passes) { return passes % 2 == 0 ? params.sorted : borrowed; };
  bool is_valid = true;
  for_each_in_grid(unsorted.edges, [&](int64_t edge) {
    const int64_t group = unsorted.group_of(edge);
    is_valid &= group < unsorted.groups;
    before_last(params.passes)[edge] = static_cast<Entry>(group) << 32 | edge;
  });
  sync_grid();
#pragma unroll 1
  for (int left = params.passes; left > 0; --left) {
    sort_by_digit(params, {32 + (params.passes - left) * kDigitBits}, before_last(left),
                  before_last(left - 1), shared);
  }
  write_grouping(params);
  if (params.kept.header != nullptr && blockIdx.x == 0 && threadIdx.x == 0)
    *params.kept.header = header;
  // After the last barrier, which the other threads would wait at.
  TX_DEVICE_CHECK(is_valid || !unsorted.checks_keys,
                  "the index of a scatter must lie within the rows of its result");
}

}  // namespace

void regroup(const Unsorted& unsorted, const GroupingArrays& kept, Context& context) {
  const int64_t blocks = std::min<int64_t>(
      ceil_div(std::max({unsorted.edges, unsorted.groups + 1, unsorted.partner_entries()}), kTile),
      context.sm_count() * kBlocksPerSm);
  const int bits = std::bit_width(static_cast<uint64_t>(unsorted.groups));
  launch(regroup_kernel, {.blocks = blocks, .threads = kThreads, .cooperative = true},
         {unsorted, kept, ceil_div(bits, kDigitBits), context.allocate_array<Entry>(unsorted.edges),
          context.allocate_array<uint64_t>(blocks), context.allocate_array<int>(blocks * kDigits)},
         context);
}

}  // namespace torch_ext::reduce
