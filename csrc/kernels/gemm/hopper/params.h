// What the host hands the Hopper kernel, and the layout of its shared memory.
#pragma once

#include <cuda.h>

#include "kernels/core/context.h"
#include "kernels/gemm/problem.h"
#include "kernels/gemm/scheduler.h"

namespace torch_ext::gemm::hopper {

inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kWarpgroupSize = kWarpgroupWarps * kWarpSize;
inline constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
inline constexpr int kWarps = kWarpgroupWarps + kConsumerWarps;
inline constexpr int kThreads = kWarps * kWarpSize;
// The producer's warp 0 schedules, and the other three load. Where operands are converted, its odd
// warps do that instead, and warp 0 loads as well.
TX_HOST_DEVICE constexpr int first_loader(Math math) { return traits_of(math).converts ? 0 : 1; }
inline constexpr int kConverterWarps = 2;
// The last two, where an operand is gathered.
inline constexpr int kGatherWarps = 2;
// So many tiles may be published and not yet finished.
inline constexpr int kRingTiles = 8;

// A warp's accumulators go to and from memory in strips of one line.
inline constexpr int kStripRowBytes = 128;

// Between the rows of a partial tile, of which whole groups of eight columns are written. Those of
// a narrow result lie closer, so that the second launch reads fewer lines.
TX_HOST_DEVICE constexpr int partial_pitch(int tile_cols, int result_cols) {
  return result_cols < tile_cols ? round_up(result_cols, 8) : tile_cols;
}

// 64 rows of a K-major operand, or one box of an M- or N-major one of 16 bits.
inline constexpr int kBoxBytes = kMmaRows * kBlockKBytes;

// Byte offsets. Swizzled regions start on multiples of 1024.
namespace shared {
inline constexpr int kBarrierBytes = 8;
inline constexpr int kStagingPerWarp = 2 * kStripRows * kStripRowBytes;
inline constexpr int kBiasPerConsumer = 1024;
inline constexpr int kStaging = 0;
inline constexpr int kBias = kStaging + kConsumerWarps * kStagingPerWarp;
inline constexpr int kRing = kBias + kConsumers * kBiasPerConsumer;
inline constexpr int kRingBarriers = kRing + kRingTiles * sizeof(WorkTile);
inline constexpr int kScheduler = kRingBarriers + (2 * kRingTiles + 1) * kBarrierBytes;
inline constexpr int kStageBarriers = kScheduler + 32;
inline constexpr int kSliceBarriers =
    kStageBarriers + (3 * kMaxStages + kConsumers) * kBarrierBytes;
inline constexpr int kStages = round_up(kSliceBarriers + 2 * kBarrierBytes, 1024);
inline constexpr int kMaxBytes = kStages + kPipelineBytes;
static_assert(kMaxBytes <= 227 * 1024);
}  // namespace shared

// Which of a tile's columns have a scale of their own.
enum class ColumnScales : uint8_t { None, OnceForAllK, ForEachKBlock };

// A place among b's scales in a stage. It is past those of the runs, and one of the first 8
// columns'.
inline constexpr int kSharedMark = 8;

// One operand's scales, as the last producer warp copies them for each k block.
struct ScaleJob {
  const float* data;
  Coord stride;
  // From a row of the operand to one of the scales.
  int row_shift;
  // The stage gets those of every `row_step`th row of the tile's side.
  int tile_rows, row_step;
  int stage_offset;
  // Of a paired operand: from the scales of a tile's first half to those of its second.
  int pair_offset;
};

struct Fp8Params {
  // Of a and b. The last is b's with one scale for each run, for tiles whose columns all share.
  ScaleJob scales[3];
  DType kinds[2];
  ColumnScales column_scales;
  // As b's Scales have it. A tile whose columns all share has a 0 in its stages' kSharedMark.
  bool shares;
};

// How many values lie between a 16-byte boundary and the rows of a phase.
struct Shifts {
  int first, step;

  TX_HOST_DEVICE int of(int phase, Math math) const {
    return (first + phase * step) % phases_of(math);
  }
};

// How a block is organised, whichever policies it runs.
struct BlockParams {
  Cluster cluster;
  // The schedule's. The hardware's cluster holds so many of the above, one after the other.
  int cluster_slices;
  Divisor stages;
  int stage_bytes;
  int tile_cols;
  // A cooperative tile with more k blocks has its second consumer lag, if the kernel can.
  int lags_after;
  // Within a stage, which starts with a.
  int b_offset;
  // The warps that fill each stage, and how many of their threads arrive at its barrier.
  int loaders, loading_threads;
  // Of b, in each stage.
  int converted_boxes;
  bool a_k_major, b_k_major;
  bool pingpong;
  Fp8Params fp8;
  Shifts shifts;

  TX_HOST_DEVICE int launched_cluster_size() const { return cluster.size() * cluster_slices; }
  TX_HOST_DEVICE int launched_rank(int block) const {
    return block & (launched_cluster_size() - 1);
  }
  TX_HOST_DEVICE int warps_per_tile() const { return pingpong ? kWarpgroupWarps : kConsumerWarps; }
};

// What one producer warp loads for each k block: some boxes of one operand. One thread takes
// about 100 cycles to issue a box, so a single loader would hold up all but the largest tiles.
struct LoadJob {
  int boxes;  // 0 for a warp with nothing to do.
  int is_of_b;
  // Where several blocks of the cluster need these boxes, each loads this many rows of each, for
  // all.
  int multicast_rows;
  // A byte for each rank: the mask of those blocks, and above it, which part of the rows it loads.
  unsigned multicast_by_rank;
  // How a k block moves the box's corner.
  int x_step, y_step;
  // 0 along a broadcast batch dimension, else 1.
  int outer_step, inner_step;
  int first_row;  // Within the tile.
  int stage_offset;
  int bytes, box_bytes;
  // Of the operand: 1, or one for each segment.
  int maps;
};

// Where an operand's segments start. The entries after the last are the largest int.
struct SegmentTable {
  int k_blocks[kMaxSegments + 1];
  int rows[kMaxSegments];
  int across;
  // A tile then has one box from each.
  bool is_paired;
};

struct TmaParams {
  LoadJob jobs[kWarpgroupWarps];
  // Of a and b in turn.
  CUtensorMap maps[2 * kMaxSegments];
  SegmentTable segments[2];
};

// The boxes of a's jobs are phases, which `first_row` and `multicast_rows` count too.
struct ShiftedParams {
  TmaParams jobs;
  CUtensorMap phases[phases_of(Math::Bf16)];
};

struct ResultParams {
  // Of the result and of the pre-activation.
  CUtensorMap maps[2];
  Output output;
  float* partials;
  // They lie as the result does, so that the second launch both loads and stores vectors.
  bool partials_by_columns;
  // The rows are aligned and hold whole vectors.
  bool out_by_vector, c_by_vector;
  // The same of the columns of a result that needs no other trip through the staging buffers. The
  // map is then of its transpose.
  bool stores_transposed;
};

template <class SchedulerParams, class ProducerParams>
struct KernelParams {
  ProducerParams producer;
  BlockParams block;
  SchedulerParams scheduler;
  ResultParams result;
};

using DenseParams = KernelParams<Schedule, TmaParams>;

template <class Params, class EpilogueParams>
struct WithEpilogue : Params {
  EpilogueParams epilogue;
};

using DenseLaunch = void(ConsumerShape shape, const DenseParams& params, const Context& context);
// Takes `producer` in place of the one in `params`.
using ShiftedLaunch = void(Math math, ConsumerShape shape, const ShiftedParams& producer,
                           const DenseParams& params, const Context& context);

}  // namespace torch_ext::gemm::hopper
