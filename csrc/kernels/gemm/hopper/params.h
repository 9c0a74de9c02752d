// What the host hands the Hopper kernel, and the layout of its shared memory.
#pragma once

#include <cuda.h>

#include "kernels/core/context.h"
#include "kernels/core/output.h"
#include "kernels/gemm/scheduler.h"

namespace torch_ext::gemm::hopper {

inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kWarpgroupSize = kWarpgroupWarps * kWarpSize;
inline constexpr int kThreads = (1 + kConsumers) * kWarpgroupSize;
// For 32-bit operands, the producer's odd warps convert instead of loading.
inline constexpr int kConverterWarps = 2;

// The epilogue moves a warp's accumulators in strips of this size.
inline constexpr int kStripRows = 16;
inline constexpr int kStripRowBytes = 128;

// Byte offsets. Swizzled regions start on multiples of 1024.
namespace shared {
inline constexpr int kStagingPerWarp = 2 * kStripRows * kStripRowBytes;
inline constexpr int kBiasPerConsumer = 1024;
inline constexpr int kStaging = 0;
inline constexpr int kBias = kStaging + kConsumers * kWarpgroupWarps * kStagingPerWarp;
inline constexpr int kBarriers = kBias + kConsumers * kBiasPerConsumer;
inline constexpr int kStages = kBarriers + 1024;
inline constexpr int kMaxBytes = kStages + kPipelineBytes;
}  // namespace shared

// What one producer warp loads for each k block: some boxes of one operand. One thread takes
// about 100 cycles to issue a box, so a single producer would hold up all but the largest tiles.
struct LoadJob {
  int boxes;  // 0 for a warp with nothing to do.
  // Where several blocks of the cluster need these boxes, each loads this many rows of each, for
  // all.
  int multicast_rows;
  int k_major;
  // 0 along a broadcast batch dimension, else 1.
  int outer_step, inner_step;
  int first_row;  // Within the tile.
  int stage_offset;
  int bytes;
};

// 64 rows of a K-major operand, or one box of an M- or N-major one of 16 bits.
inline constexpr int kBoxBytes = kMmaRows * kBlockKBytes;

struct KernelParams {
  CUtensorMap operand_maps[2];
  // Of the result and of the pre-activation.
  CUtensorMap out_maps[2];
  // Two for a, then two for b.
  LoadJob jobs[kWarpgroupWarps];
  int active_jobs;
  // Of b, in each stage.
  int converted_boxes;
  Schedule schedule;
  Output output;
  float* partials;
  int rows, cols;
  Divisor stages;
  int stage_bytes;
  bool pingpong;
  // The rows are aligned and hold whole vectors.
  bool out_by_vector, c_by_vector;

  TX_HOST_DEVICE const LoadJob& a() const { return jobs[0]; }
  TX_HOST_DEVICE const LoadJob& b() const { return jobs[2]; }
};

// Each is compiled in a file of its own, so that they build side by side.
void launch_fp16(ConsumerShape shape, const KernelParams& params, const Context& context);
void launch_bf16(ConsumerShape shape, const KernelParams& params, const Context& context);
void launch_tf32(ConsumerShape shape, const KernelParams& params, const Context& context);
void launch_fp32(ConsumerShape shape, const KernelParams& params, const Context& context);

// Adds up the partials of the split tiles and applies the output.
void finish_split_tiles(const KernelParams& params, const Context& context);

}  // namespace torch_ext::gemm::hopper
