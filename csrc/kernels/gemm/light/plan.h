// Plans of the light kernels, which read operands where they lie and need no set-up. They serve
// products that are small, thin, or unaligned and bound by memory. Planning needs no GPU.
#pragma once

#include "kernels/gemm/plan.h"

namespace torch_ext::gemm::light {

inline constexpr int kMaxThreads = 256;
inline constexpr int kMaxWarps = kMaxThreads / kWarpSize;

// The sums of one warp of the direct kernel.
inline constexpr int kWarpRows = 32;
inline constexpr std::array kWarpCols{8, 16, 32, 48, 64};
inline constexpr int kStages = 4;

// Rows and columns of the sums of one thread of the streaming kernel.
inline constexpr auto kThreadTiles = std::to_array<std::array<int, 2>>({{1, 1}, {1, 4}, {4, 4}});

// Values of 32 bits and more are multiplied in fp64, whose sums take two registers each.
constexpr bool has_warp_cols(int cols, int bytes) { return bytes == 2 || cols <= 32; }
constexpr int mma_depth(int bytes) { return bytes == 2 ? 16 : 8; }

// How many values of k a streaming thread loads before it waits for any.
constexpr int stream_depth(int rows, int cols, int bytes) {
  return std::max((rows * cols == 1 ? 32 : 16) / bytes / rows, 4);
}

// With no more values than this, as in an outer product, it does not pad them to a round.
inline constexpr int kFewSteps = 2;

// As many as the registers allow.
constexpr int stream_blocks_per_sm(int rows, int bytes) { return (rows > 1 ? 3 : 4) - bytes / 8; }
constexpr int direct_blocks_per_sm(int cols, int bytes) {
  return cols <= (bytes == 2 ? 32 : 16) ? 3 : 2;
}

struct Shape {
  // Its math is not read where cuBLAS is the alternative.
  gemm::Shape product;
  int bytes = 2;
  // What runs the product otherwise: Hopper, or Cublas with a launch for each outer batch index.
  Path otherwise = Path::Hopper;
  int64_t outer = 1;
  // The GPU has the direct kernel for this type, and both operands have contiguous rows.
  bool may_be_direct = true;

  Shape swapped() const {
    Shape shape = *this;
    shape.product = product.swapped();
    return shape;
  }
  bool operator==(const Shape&) const = default;
};

struct Plan {
  // Direct or Stream.
  Path path = Path::Direct;
  // The sums of one warp of the direct kernel, or of one thread of the streaming one.
  int rows = kWarpRows;
  int cols = kWarpRows;
  // The warps that make a tile of the direct kernel.
  int row_warps = 1;
  int col_warps = 1;
  // The warps or threads of a block, and the blocks, that share the same sums' k. More
  // slices than a cluster has blocks are added up by a second launch.
  int k_lanes = 1;
  int slices = 1;

  bool operator==(const Plan&) const = default;
  int tile_rows() const { return rows * row_warps; }
  int tile_cols() const { return cols * col_warps; }
  int warps() const { return row_warps * col_warps * k_lanes; }
  bool has_kernel(int bytes) const;

  // A warp's columns take the thinner side, and a thread's take a vector.
  bool swaps(int64_t m, int64_t n) const { return path == Path::Direct ? n > m : n == 1; }

  // For an unaligned result, a thread's columns lie apart so that its neighbours' stores coalesce.
  // Where many share each sum, that would only scatter the loads.
  bool may_interleave() const { return k_lanes <= 4; }

  int64_t slice_length(int64_t k, int bytes) const {
    return round_up(ceil_div(k, slices), path == Path::Direct ? mma_depth(bytes) : k_lanes);
  }
  int64_t count_tiles(const gemm::Shape& swapped) const {
    return swapped.batch * ceil_div(swapped.m, tile_rows()) * ceil_div(swapped.n, tile_cols());
  }
};

// One operand's part of a stage of the direct kernel: a piece of each of its stored rows.
struct StagedLines {
  int count;
  int bytes;

  // A line may start anywhere in its first vector.
  int most_vectors() const { return ceil_div(bytes, kVectorBytes) + 1; }
};

// The direct kernel's use of shared memory, for a shape that is swapped if the plan says so.
struct Staging {
  // Values of k in a stage.
  int depth;
  int stages;
  StagedLines a, b;

  Staging(const Shape& shape, const Plan& plan);
};

std::vector<Plan> candidate_plans(const Shape& shape);

// None if the other path is expected to be faster. It is a pure function of the shape.
std::optional<Plan> choose_plan(const Shape& shape);

}  // namespace torch_ext::gemm::light
