// How the Hopper kernel runs one product. Plain C++: planning needs no GPU.
#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <vector>

#include "kernels/core/matrix.h"
#include "kernels/gemm/math.h"

namespace torch_ext::gemm {

// In the order of torch_ext._plan.
enum class Path : uint8_t { EpilogueOnly, Cublas, Hopper, Direct, Stream };

inline constexpr int kMmaRows = 64;
inline constexpr int kConsumers = 2;
// A warp's part of a band, which it stores at once.
inline constexpr int kStripRows = 16;
// An FP8 tile is made of such runs of columns, so that none crosses a block of scales.
inline constexpr int kSharedScaleCols = 64;
// What is left of an SM's shared memory beside the epilogue's staging and the barriers.
inline constexpr int kPipelineBytes = 192 * 1024;
inline constexpr int kCompactPipelineBytes = 78 * 1024;
inline constexpr int kMaxStages = 18;
// Split tiles run in rounds whose fp32 partials fit in this much.
inline constexpr int64_t kMaxWorkspaceBytes = int64_t{64} << 20;

// The speed of memory for which the cost models' constants are given.
inline constexpr int kH100GigabytesPerSecond = 3352;

// Between the widths of tiles.
inline constexpr int kColsStep = 16;

// The accumulators of one consumer warpgroup: the only part of a plan that is compiled in.
struct ConsumerShape {
  int rows;
  int cols;

  // Few enough registers for two blocks on an SM.
  constexpr bool may_be_compact(Math math) const {
    return rows * cols <= 64 * 64 && traits_of(math).bytes() == 2;
  }
  constexpr bool fills_registers() const { return rows * cols > 128 * 160; }
  // The main loop of FP8 has a second set of sums.
  constexpr bool fills_registers_in_loop(bool is_fp8) const {
    return is_fp8 ? rows * cols > 64 * 128 : fills_registers();
  }
  // The gathering warps need more registers than any other producer.
  constexpr bool may_gather() const { return !fills_registers(); }
  // Not where the bias is loaded after the main loop, which all warps must do for the whole tile.
  constexpr bool may_sum_in_cluster(Math math) const {
    return !fills_registers() && !traits_of(math).has_scales();
  }
  constexpr bool is_medium() const { return rows * cols >= 64 * 128 && !fills_registers(); }

  // Where operands are converted, leaving out the rarer widths keeps the build short.
  constexpr bool suits(Math math) const {
    const MathTraits traits = traits_of(math);
    const bool is_common = cols % 64 == 0 || cols == 32 || cols == 96;
    const bool has_width =
        traits.has_scales() ? cols % kSharedScaleCols == 0 : is_common || !traits.converts;
    return has_width && rows * cols <= traits.max_accumulators;
  }

  // With 16 bits, one kernel has main loops for several widths, and the accumulators of the widest.
  constexpr ConsumerShape widest_in_kernel(Math math) const {
    if (traits_of(math).bytes() != 2) return *this;
    return {rows, round_up(cols, cols <= 32 || rows > kMmaRows ? 32 : 64)};
  }
  bool operator==(const ConsumerShape&) const = default;
};

inline constexpr auto kConsumerShapes = std::to_array<ConsumerShape>({
    {64, 256}, {64, 240}, {64, 224},  {64, 208},  {64, 192},  {64, 176},  {64, 160},
    {64, 144}, {64, 128}, {64, 112},  {64, 96},   {64, 80},   {64, 64},   {64, 48},
    {64, 32},  {64, 16},  {128, 192}, {128, 176}, {128, 160}, {128, 144}, {128, 128},
});

// Which tiles an epilogue is compiled for, of those that suit the math.
using TileFilter = bool (*)(Math, ConsumerShape);
constexpr bool every_tile(Math /*math*/, ConsumerShape /*shape*/) { return true; }
// Of the loss and the MLP: the two that ping-pong best, and one for few rows.
constexpr bool block_tile(Math math, ConsumerShape shape) {
  return traits_of(math).bytes() == 2 && (shape.cols == 128 || shape == ConsumerShape{128, 192});
}

// The widths of the tiles that may shift, which have 128 rows and cooperative consumers.
constexpr std::array<int, 3> shifted_cols(Math math) {
  if (math == Math::Tf32) return {64, 128, 256};
  return math == Math::Fp32 ? std::array{32, 64, 128} : std::array{128, 192, 256};
}
constexpr bool has_shifted_kernels(Math math) { return math != Math::Fp8; }
// Rows that are so many apart are equally far from a 16-byte boundary.
TX_HOST_DEVICE constexpr int phases_of(Math math) { return kVectorBytes / traits_of(math).bytes(); }

// The most blocks that a cluster may have on every Hopper GPU.
inline constexpr int kMaxClusterSize = 8;

// Rows and columns of blocks.
inline constexpr auto kClusterShapes =
    std::to_array<std::array<int, 2>>({{1, 1}, {1, 2}, {2, 1}, {2, 2}, {4, 1}, {1, 4}});

struct OperandTraits {
  bool k_major = true;
  // The stored rows are a multiple of 128 bytes apart.
  bool rows_on_lines = true;
  // Each block then loads all of it for itself.
  bool is_gathered = false;
  // It is packed, unless it may shift and the plan does.
  bool is_unaligned = false;
  bool may_shift = false;
  // Its rows are those of several segments, one after the other or in pairs.
  bool is_joined = false, is_paired = false;

  // A box holds rows of one segment, and one that is not K-major has 64.
  constexpr bool suits(int tile_side) const {
    return is_paired ? k_major || tile_side == 2 * kMmaRows
                     : !is_joined || tile_side % kMmaRows == 0;
  }
  bool operator==(const OperandTraits&) const = default;
};

// All that a plan depends on.
struct Shape {
  int64_t batch = 1;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  OperandTraits a, b;
  bool out_by_vector = true;
  // Of each element; 0 for an absent c.
  int out_bytes = 2;
  int c_bytes = 0;
  // 0 leaves it to the planner.
  int split_k = 0;
  int sm_count = 0;
  Math math = Math::Bf16;
  // One that costs more than a comparison.
  bool smooth_activation = false;
  // The GPU has more SMs than sm_count, which are to stay free.
  bool leaves_sms = false;
  TileFilter has_tile = every_tile;
  int gigabytes_per_second = kH100GigabytesPerSecond;
  // The epilogue or the producer tells a from b.
  bool keeps_operands = false;
  // Only ping-pong hides it, and it needs the SMs that clusters of four leave over.
  bool long_epilogue = false;
  // The kernel is compiled only for the tiles that do.
  bool may_gather = false;
  // The matrices have m rows only on average.
  bool has_uneven_rows = false;
  // For a part of a product: what is left of the whole's allowance.
  std::optional<int64_t> given_allowance;

  // The bytes that a call may take beside its result.
  double allowance() const {
    return static_cast<double>(
        given_allowance.value_or((16 << 20) + batch * m * n * out_bytes / 2));
  }
  double memory_slowness() const { return 1.0 * kH100GigabytesPerSecond / gigabytes_per_second; }
  bool has_kernel(ConsumerShape shape) const {
    return shape.suits(math) && has_tile(math, shape) && b.suits(shape.cols) &&
           (shape.may_gather() || !may_gather);
  }
  bool gathers() const { return a.is_gathered || b.is_gathered; }
  int64_t k_blocks() const { return ceil_div(k, block_k(math)); }

  Shape swapped() const {
    Shape shape = *this;
    std::swap(shape.m, shape.n);
    std::swap(shape.a, shape.b);
    return shape;
  }
  bool operator==(const Shape&) const = default;
};

struct Plan {
  ConsumerShape consumer = kConsumerShapes[0];
  // The consumers take whole tiles in turn, rather than half of each tile.
  bool pingpong = false;
  // The blocks in a cluster's column load their b together; those in a row, their a.
  int cluster_rows = 1;
  int cluster_cols = 1;
  // The kernel computes the transposed result, which puts n on the tensor cores' 64 rows.
  bool swapped = false;
  // Slices of k for each tile.
  int split_k = 1;
  // The k blocks of the last, partial wave of tiles are dealt evenly to all SMs.
  bool stream_k = false;
  // A block takes half an SM. Two blocks then hide each other's latency, or
  // the next kernel sets up beside this one.
  bool compact = false;
  // An unaligned a is not packed: the consumers shift its values into place.
  bool shifts = false;
  // A tile's slices are blocks of one cluster, which add them up without a second launch.
  bool sums_in_cluster = false;

  bool operator==(const Plan&) const = default;
  int tile_rows() const { return consumer.rows * (pingpong ? 1 : kConsumers); }
  int tile_cols() const { return consumer.cols; }
  // Of the blocks that share loads. With all of their slices, they make the hardware's cluster.
  int cluster_size() const { return cluster_rows * cluster_cols; }
  int cluster_slices() const { return sums_in_cluster ? split_k : 1; }
  int launched_cluster_size() const { return cluster_size() * cluster_slices(); }
  // Each block loads whole groups of 8 swizzled rows.
  bool can_multicast() const { return consumer.cols % (8 * cluster_rows) == 0; }
  bool suits(Math math) const {
    const bool may_shift = has_shifted_kernels(math) && consumer.rows == kMmaRows && !pingpong &&
                           std::ranges::count(shifted_cols(math), consumer.cols) == 1;
    const bool may_sum = consumer.may_sum_in_cluster(math) && !compact &&
                         (split_k == 2 || split_k == 4) &&
                         launched_cluster_size() <= kMaxClusterSize;
    return consumer.suits(math) && (!shifts || may_shift) && (!sums_in_cluster || may_sum) &&
           (!compact || consumer.may_be_compact(math));
  }

  int workers(int sm_count) const {
    // A cluster cannot span two of the chip's processing clusters, so large ones leave some SMs
    // over. The number is fixed, not queried, so that all cards of one model give the same bits.
    const int size = launched_cluster_size();
    const int usable = sm_count - (size == 8 ? 20 : size == 4 ? 12 : 0);
    return std::max(usable / size, 1) * cluster_slices() * (compact ? 2 : 1);
  }
  int stages(int bytes_each) const {
    return std::min((compact ? kCompactPipelineBytes : kPipelineBytes) / bytes_each, kMaxStages);
  }
};

// Set by tests and benchmarks, to reach a path or a plan that would not be chosen.
struct Forced {
  bool cublas = false;
  std::optional<Plan> plan;
  // Any plan of the Hopper kernel, even where a light kernel is faster.
  bool hopper = false;
  // Told of each block's and each grouped product, whose shapes only their launchers know.
  void (*observe)(const Shape&, const Plan&) = nullptr;
};

// Shared memory for one k block of an operand. An m- or n-major one comes in square boxes.
constexpr int operand_stage_bytes(int rows, bool k_major, Math math) {
  return (k_major ? rows : round_up(rows, block_k(math))) * kBlockKBytes;
}

// The same of an a that shifts: each stored row has a vector more, and they lie phase by phase.
TX_HOST_DEVICE constexpr int shifted_line_bytes(bool k_major, Math math) {
  return (k_major ? kBlockKBytes : kConsumers * kMmaRows * traits_of(math).bytes()) + kVectorBytes;
}
TX_HOST_DEVICE constexpr int phase_bytes(bool k_major, Math math) {
  return (k_major ? kConsumers * kMmaRows : block_k(math)) / phases_of(math) *
         shifted_line_bytes(k_major, math);
}

// The bf16 pieces of b take half as much again as its fp32 values. A scale takes 4 bytes a row.
constexpr int stage_bytes(int a_bytes, int b_bytes, Math math) {
  if (traits_of(math).has_scales()) {
    return round_up((a_bytes + b_bytes) / kBlockKBytes * (kBlockKBytes + 4), 1024);
  }
  return a_bytes + b_bytes + (traits_of(math).pieces > 1 ? b_bytes / 2 : 0);
}

// The six products of fp32, and the scales of FP8, are taken in an order that is not symmetric.
constexpr bool may_swap(Math math, bool batch_invariant) {
  return (traits_of(math).pieces == 1 && !traits_of(math).has_scales()) || !batch_invariant;
}

// Cluster tiles, for a shape that is already swapped if the plan is.
inline int64_t count_tiles(const Shape& shape, const Plan& plan) {
  return shape.batch * ceil_div(shape.m, plan.tile_rows() * plan.cluster_rows) *
         ceil_div(shape.n, plan.tile_cols() * plan.cluster_cols);
}

std::vector<Plan> candidate_plans(const Shape& shape);

// A pure function of the shape: nothing is timed, so the same call always gives the same bits.
Plan choose_plan(const Shape& shape);

// The forced plan instead, if the shape allows it.
Plan choose_plan(const Shape& shape, const Forced& forced);

}  // namespace torch_ext::gemm
