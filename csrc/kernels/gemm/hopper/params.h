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

// The epilogue moves a warp's accumulators in pieces of this size.
inline constexpr int kPieceRows = 16;
inline constexpr int kPieceCols = 32;

// Byte offsets. Swizzled regions start on multiples of 1024.
namespace shared {
inline constexpr int kStagingPerWarp = 4096;
inline constexpr int kBiasPerConsumer = 1024;
inline constexpr int kStaging = 0;
inline constexpr int kBias = kStaging + kConsumers * kWarpgroupWarps * kStagingPerWarp;
inline constexpr int kBarriers = kBias + kConsumers * kBiasPerConsumer;
inline constexpr int kStages = kBarriers + 1024;
inline constexpr int kMaxBytes = kStages + kPipelineBytes;
}  // namespace shared

// How one block loads its part of one k block of an operand.
struct OperandLoad {
  bool k_major;
  // Both blocks of the cluster need this tile: each loads half of every box, for both.
  bool multicast;
  // 0 along a broadcast batch dimension, else 1.
  int outer_step, inner_step;
  int boxes;
  // The extent of a box, or of half of one, along its strided dimension.
  int box_rows;
  int stage_offset;
};

struct KernelParams {
  CUtensorMap a_map, b_map, out_map;
  OperandLoad a, b;
  Schedule schedule;
  Output output;
  float* partials;
  int rows, cols;
  int stages, stage_bytes;
  int prefetch;
  bool pingpong;
  bool out_by_tma;
  // c has the result's type and aligned rows, so it can be copied straight into the staging.
  bool c_by_vector;
};

// Each is compiled in a file of its own, so that they build side by side.
void launch_fp16(ConsumerShape shape, const KernelParams& params, const Context& context);
void launch_bf16(ConsumerShape shape, const KernelParams& params, const Context& context);

// Adds up the partials of the split tiles and applies the output.
void finish_split_tiles(const KernelParams& params, const Context& context);

}  // namespace torch_ext::gemm::hopper
