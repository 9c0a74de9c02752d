// Checks a kept grouping against the edges, and sorts them again if they differ. Only the device
// learns which, so this is one kernel around CUB's block primitives, not its device sort. The sort
// is a stable one by digits, from the lowest.
//
// It goes in phases, each cut into as many runs as there are blocks. Blocks draw the runs in order,
// and start one when all of the earlier phases' have ended. So they wait only for blocks that are
// running, and any number of SMs will do.
#include <bit>
#include <cub/block/block_radix_rank.cuh>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cuda/atomic>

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

// Starts as zeros.
struct Progress {
  // Runs, of all phases.
  int drawn, ended;
  // Without the salt.
  uint64_t fingerprint;
};

struct RegroupParams {
  Unsorted unsorted;
  GroupingArrays kept;
  int passes;
  // An entry for each edge. The passes alternate between these and the kept arrays, and end here.
  Entry* sorted;
  // For each run, its count of each digit.
  int* counts;
  // Null for a single block, which has its own.
  Progress* progress;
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
  // For each digit: where the run's next entry goes, and where the tile's first one is ranked.
  int next[kDigits];
  int first_rank[kDigits + 1];
  Progress own_progress;
  // The number of the block's run among all, or -1 if there is no more to do.
  int drawn;
};

struct DigitAt {
  int shift;

  TX_DEVICE uint32_t Digit(Entry entry) const { return entry >> shift & (kDigits - 1); }
};

template <class T>
TX_DEVICE auto atomic(T& value) {
  return cuda::atomic_ref<T, cuda::thread_scope_device>(value);
}

template <class Visit>
TX_DEVICE void for_each_in_run(int run, int64_t size, Visit visit) {
  for (int64_t i = run * kThreads + threadIdx.x; i < size; i += gridDim.x * kThreads) visit(i);
}

// This thread's part of the fingerprint.
TX_DEVICE uint64_t sum_terms(int run, const Indices& indices, int64_t size, int64_t first_place) {
  const auto sum_as = [&](const auto* entries) {
    uint64_t sum = 0;
    for (int64_t first = int64_t{run} * kTile + threadIdx.x; first < size;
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

TX_DEVICE void add_to_fingerprint(int run, const Unsorted& unsorted, Progress& progress,
                                  Shared& shared) {
  const uint64_t part =
      Reduce(shared.reduce)
          .Sum(sum_terms(run, unsorted.keys, unsorted.edges, 0) +
               sum_terms(run, unsorted.partners, unsorted.partner_entries(), unsorted.edges));
  if (threadIdx.x == 0) atomic(progress.fingerprint).fetch_add(part, cuda::memory_order_relaxed);
}

// A run's whole tiles of entries, which follow those of the run before.
struct Tiles {
  const Entry* from;
  int64_t begin, end;

  TX_DEVICE Tiles(int run, const Entry* from, int64_t edges) : from(from) {
    const int64_t length = round_up(ceil_div(edges, gridDim.x), kTile);
    begin = min(run * length, edges);
    end = min(begin + length, edges);
  }

  // In the order that Rank keeps among equals. The padding is ranked last.
  TX_DEVICE auto load(int64_t tile) const {
    const int64_t first = tile + threadIdx.x / kWarpSize * kWarpSize * kItems + lane_id();
    return make_fragment<kItems>([&](int i) {
      return first + i * kWarpSize < end ? from[first + i * kWarpSize] : ~Entry{0};
    });
  }
};

TX_DEVICE void count_digits(int run, const Tiles& tiles, DigitAt digit, int* counts,
                            Shared& shared) {
  const bool has_digit = threadIdx.x < kDigits;
  if (has_digit) shared.next[threadIdx.x] = 0;
  __syncthreads();
  for (int64_t tile = tiles.begin; tile < tiles.end; tile += kTile) {
    const auto entries = tiles.load(tile);
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (entries[i] != ~Entry{0}) atomicAdd(&shared.next[digit.Digit(entries[i])], 1);
    }
  }
  __syncthreads();
  if (has_digit) counts[run * kDigits + threadIdx.x] = shared.next[threadIdx.x];
}

TX_DEVICE void move_by_digit(int run, const Tiles& tiles, DigitAt digit, const int* counts,
                             Entry* to, Shared& shared) {
  const bool has_digit = threadIdx.x < kDigits;
  int total = 0;
  int before = 0;
#pragma unroll 16
  for (int other = 0; other < (has_digit ? gridDim.x : 0); ++other) {
    const int count = counts[other * kDigits + threadIdx.x];
    total += count;
    before += other < run ? count : 0;
  }
  Scan(shared.scan).ExclusiveSum(total, total);
  if (has_digit) shared.next[threadIdx.x] = total + before;

  const int64_t end = tiles.end;
  for (int64_t tile = tiles.begin; tile < end; tile += kTile) {
    auto entries = tiles.load(tile);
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
}

// The phases after the fingerprint's: one makes the entries, two sort by each digit, two find the
// partners if there are any, and one writes the rest.
TX_DEVICE int sorting_phases(const RegroupParams& params) {
  return 2 + 2 * params.passes + (params.unsorted.kind != Partners::None ? 2 : 0);
}

// Returns false if it met a key that is in no group.
TX_DEVICE bool sort_run(const RegroupParams& params, int phase, int run, Shared& shared) {
  const Unsorted& unsorted = params.unsorted;
  const GroupingArrays& kept = params.kept;
  const int64_t edges = unsorted.edges;
  const auto entries_after = [&](int passes) {
    return (params.passes - passes) % 2 == 0 ? params.sorted : reinterpret_cast<Entry*>(kept.edge);
  };
  const auto edge_at = [&](int64_t place) { return static_cast<int32_t>(params.sorted[place]); };
  const int later_phases = sorting_phases(params) - 1 - phase;
  bool is_valid = true;
  if (phase == 0) {
    for_each_in_run(run, edges, [&](int64_t edge) {
      const int64_t group = unsorted.group_of(edge);
      is_valid &= group < unsorted.groups;
      entries_after(0)[edge] = static_cast<Entry>(group) << 32 | edge;
    });
  } else if (const int pass = (phase - 1) / 2; pass < params.passes) {
    const Tiles tiles(run, entries_after(pass), edges);
    const DigitAt digit{32 + pass * kDigitBits};
    phase % 2 == 1
        ? count_digits(run, tiles, digit, params.counts, shared)
        : move_by_digit(run, tiles, digit, params.counts, entries_after(pass + 1), shared);
  } else if (later_phases == 2) {
    // Found in the edges' own order, where neighbours search alike, and only then permuted.
    for_each_in_run(run, edges, [&](int64_t e) { kept.edge[e] = unsorted.partner_of(e); });
  } else if (later_phases == 1) {
    for_each_in_run(run, edges, [&](int64_t i) { kept.partner[i] = kept.edge[edge_at(i)]; });
  } else {
    for_each_in_run(run, edges, [&](int64_t i) { kept.edge[i] = edge_at(i); });
    for_each_in_run(run, unsorted.groups + 1, [&](int64_t group) {
      kept.offsets[group] =
          count_leading(edges, [&](int64_t i) { return params.sorted[i] >> 32 < group; });
    });
  }
  return is_valid;
}

__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    regroup_kernel(const __grid_constant__ RegroupParams params) {
  __shared__ Shared shared;
  GroupingHeader* const header = params.kept.header;
  Progress& progress = params.progress != nullptr ? *params.progress : shared.own_progress;
  const int runs = gridDim.x;
  const int checking_runs = header != nullptr ? runs : 0;
  const int all_runs = checking_runs + sorting_phases(params) * runs;
  const auto fingerprint = [&] {
    return params.unsorted.salt + atomic(progress.fingerprint).load(cuda::memory_order_relaxed);
  };
  const auto draw = [&] {
    const int drawn = atomic(progress.drawn).fetch_add(1, cuda::memory_order_relaxed);
    if (drawn >= all_runs) return -1;
    while (atomic(progress.ended).load(cuda::memory_order_acquire) < drawn - drawn % runs) {
    }
    const bool is_checked = header != nullptr && drawn >= checking_runs;
    return is_checked && header->fingerprint == fingerprint() ? -1 : drawn;
  };
  const auto end_run = [&] {
    const int ended = atomic(progress.ended).fetch_add(1, cuda::memory_order_acq_rel) + 1;
    // Only now, when no run is left that would take the new fingerprint for a match.
    if (ended == all_runs && header != nullptr) *header = {fingerprint(), header->sorts + 1};
  };
  if (threadIdx.x == 0) shared.own_progress = {};
  wait_for_previous_kernel();

  bool is_valid = true;
  for (;;) {
    if (threadIdx.x == 0) shared.drawn = draw();
    __syncthreads();
    const int drawn = shared.drawn;
    if (drawn < 0) break;
    if (drawn < checking_runs) {
      add_to_fingerprint(drawn, params.unsorted, progress, shared);
    } else {
      is_valid &= sort_run(params, (drawn - checking_runs) / runs, drawn % runs, shared);
    }
    __syncthreads();
    if (threadIdx.x == 0) end_run();
  }
  // After the last run, which other blocks would wait for.
  TX_DEVICE_CHECK(is_valid || !params.unsorted.checks_keys,
                  "the index of a scatter must lie within the rows of its result");
}

}  // namespace

void regroup(const Unsorted& unsorted, const GroupingArrays& kept, Context& context) {
  const int64_t blocks = std::min<int64_t>(
      ceil_div(std::max({unsorted.edges, unsorted.groups + 1, unsorted.partner_entries()}), kTile),
      context.sm_count() * kBlocksPerSm);
  const int bits = std::bit_width(static_cast<uint64_t>(unsorted.groups));
  Progress* progress = nullptr;
  if (blocks > 1) {
    progress = context.allocate_array<Progress>(1);
    check_cuda(cudaMemsetAsync(progress, 0, sizeof(Progress), context.stream()));
  }
  launch(regroup_kernel, {blocks, kThreads},
         {unsorted, kept, ceil_div(bits, kDigitBits), context.allocate_array<Entry>(unsorted.edges),
          context.allocate_array<int>(blocks * kDigits), progress},
         context);
}

}  // namespace torch_ext::reduce
