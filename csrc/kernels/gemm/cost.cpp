// The planner's cost model: the time of the busiest block against the time that memory needs.
//
// The constants are microseconds, unless they are named a factor or a share. They were fitted to
// timings of forced plans on random shapes on an H100; docs/architecture.md has the method.
#include "kernels/gemm/cost.h"

#include <cmath>

namespace torch_ext::gemm {
namespace {

// Each launch.
constexpr double kLaunch = 1.15;
constexpr double kLaunchWithoutOverlap = 0.195;  // No room to set up beside the previous kernel.
constexpr double kFillPerLine = 0.000831;        // Until the first stage is full.
constexpr double kFinishLaunch = 1.33;
constexpr double kFinishPerPartial = 1.61e-06;
constexpr double kFinishPerScattered = 4.37e-06;  // An element of a large swapped result.

// Each k block. A line is 128 bytes of an operand.
constexpr double kMmaPerElement = 2.04e-05;
constexpr double kSharedPerLine = 0.000646;  // Read by wgmma.
constexpr double kIssue = 0.135;
constexpr double kIssueFurtherBox = 0.0321;
constexpr double kLoadLatency = 0.135;        // Spread over the stages in flight.
constexpr double kClusterLatency = 0.0474;    // For each further block of the cluster.
constexpr double kReceivePerLine = 0.000949;  // The link into one SM, multicast or not.
constexpr double kIngestPerLine = 0.000313;   // Requested by one SM.
constexpr double kReceivedLineShare = 1.84;   // On top, for every line that arrives.
constexpr double kL2PerLine = 1.36e-05;       // Requested by all SMs together.
constexpr double kStraddleFactor = 1.39;      // For rows that do not start on a cache line.

// Each k block of 32-bit operands. An fp32 consumer loads, splits, multiplies and adds in a chain.
constexpr double kGatherPerLine = 0.00102;  // Of an M-major tf32 a.
constexpr double kTransposePerLine = 0.00268;
constexpr double kSplitMmaPerElement = 6.71e-05;
constexpr double kSplitChainPerCol = 0.00512;
constexpr double kSplitPerLine = 0.00151;

// Each tile. A strip is 64 columns of 64 rows of 16-bit values.
constexpr double kTile = 0.39;
constexpr double kStrip = 0.164;
constexpr double kElementwiseStripFactor = 2.76;
constexpr double kElementwiseFp32StripFactor = 1.65;
constexpr double kNarrowStrip = 0.211;  // Stored without TMA.
constexpr double kSourceStripPerByte = 0.232;
constexpr double kActivationStrip = 0.79;
constexpr double kPingpongFusedFactor = 1.14;
constexpr double kFullRegistersFactor = 1.39;  // None are left to overlap latencies.
constexpr double kPartialStrip = 0.367;
constexpr double kCrowdingShare = 0.253;  // Compact blocks may land two to an SM.

// Memory. Operands that outsize L2 have a share of their repeated loads come from there.
constexpr double kReadPerByte = 3.7e-07;
constexpr double kWritePerByte = 3.04e-07;
constexpr double kRereadShare = 0.053;
constexpr double kStreamKRereadShare = 0.0657;  // Its blocks are not all at the same k.
constexpr double kSecondCopyShare = 0.117;      // Each half of L2 holds a shared operand.
constexpr double kBunchedShare = 0.0318;        // A few clusters spread less evenly than blocks.
constexpr double kL2Bytes = 4e7;

// Limits overlap imperfectly, so times combine by a norm, a little above the largest.
template <class... Times>
double overlapped(Times... times) {
  const auto square = [](double x) { return x * x; };
  return std::sqrt(std::sqrt(std::sqrt((square(square(square(times))) + ...))));
}

// Of that many rows of a and columns of b.
double operand_bytes(const Shape& shape, int64_t lines) {
  return (shape.math == Math::Half ? 2 : 4) * static_cast<double>(shape.batch * shape.k) *
         static_cast<double>(lines);
}

// One operand's part of one k block of one block.
struct OperandLoad {
  double staged_lines;
  double received_lines;
  double loaded_lines;
  double boxes;
  double transposed_lines;

  OperandLoad(const OperandTraits& operand, int tile, int64_t size, Math math) {
    const int staged = operand_stage_bytes(tile, operand.k_major, math) / kBlockKBytes;
    const int64_t inside =
        std::min<int64_t>(staged, operand.k_major ? size : round_up(size, block_k(math)));
    const bool straddles = !operand.rows_on_lines || (staged != tile && size > tile);
    staged_lines = staged;
    received_lines = static_cast<double>(std::min<int64_t>(staged, size));
    loaded_lines = static_cast<double>(inside) * (straddles ? kStraddleFactor : 1);
    boxes = operand.k_major ? 1 : staged_lines / block_k(math);
    transposed_lines = operand.k_major || math == Math::Half ? 0 : received_lines;
  }
};

// How the schedule loads the device, and its busiest worker.
struct Load {
  double tiles, k_blocks;
  double whole_tiles = 0, pieces = 0, worker_k_blocks = 0;
  double active_blocks = 0;
  double partial_tiles = 0;
  double streamed_share = 0;

  Load(const Shape& shape, const Plan& plan)
      : tiles(static_cast<double>(count_tiles(shape, plan))),
        k_blocks(static_cast<double>(shape.k_blocks())) {
    const double workers = plan.workers(shape.sm_count);
    const double length = std::ceil(k_blocks / plan.split_k);
    double busy = tiles;
    if (const double tail = tiles - std::floor(tiles / workers) * workers;
        plan.stream_k && tail > 0) {
      const double share = std::ceil(tail * k_blocks / workers);
      const double shares = std::ceil(tail * k_blocks / share);
      whole_tiles = std::floor(tiles / workers);
      pieces = std::fmod(k_blocks, share) > 0 ? 2 : 1;
      worker_k_blocks = share;
      partial_tiles = tail + shares;
      streamed_share = tail / tiles;
      busy = std::max(tiles, shares);
    } else if (length < k_blocks) {
      busy = partial_tiles = tiles * std::ceil(k_blocks / length);
      pieces = std::ceil(busy / workers);
      worker_k_blocks = pieces * length;
    } else {
      whole_tiles = std::ceil(tiles / workers);
    }
    worker_k_blocks += whole_tiles * k_blocks;
    active_blocks = std::min(busy, workers) * plan.cluster_size();
  }
};

// What the tensor cores and shared memory need for one k block.
double multiply_time(Math math, const Plan& plan, const OperandLoad& a, const OperandLoad& b) {
  const double rows = plan.tile_rows();
  const double cols = plan.tile_cols();
  if (math == Math::Fp32) {
    return overlapped(kSplitMmaPerElement * rows * cols,
                      kSplitChainPerCol * cols + kSplitPerLine * (rows + cols));
  }
  return overlapped(kMmaPerElement * rows * cols,
                    kSharedPerLine * rows / kMmaRows * (kMmaRows + cols) +
                        kGatherPerLine * a.transposed_lines +
                        kTransposePerLine * b.transposed_lines);
}

double k_block_time(const Shape& shape, const Plan& plan, const Load& load, const OperandLoad& a,
                    const OperandLoad& b) {
  const double per_sm = load.active_blocks > shape.sm_count ? 2 : 1;
  const double requested = a.loaded_lines / plan.cluster_cols + b.loaded_lines / plan.cluster_rows;
  const double blocks_loading =
      load.tiles * plan.cluster_size() * load.k_blocks / load.worker_k_blocks;
  const int stages =
      plan.stages(stage_bytes(static_cast<int>(a.staged_lines) * kBlockKBytes,
                              static_cast<int>(b.staged_lines) * kBlockKBytes, shape.math));
  const double boxes_per_warp =
      std::ceil(std::max(a.boxes, b.boxes) / (shape.math == Math::Half ? 2 : 1));
  const double latency = kLoadLatency + kClusterLatency * (plan.cluster_size() - 1);
  const double ingest = per_sm * kIngestPerLine *
                        (requested + kReceivedLineShare * (a.loaded_lines + b.loaded_lines));
  return overlapped(per_sm * multiply_time(shape.math, plan, a, b),
                    kIssue + kIssueFurtherBox * (boxes_per_warp - 1), latency / (stages - 1),
                    ingest, per_sm * kReceivePerLine * (a.received_lines + b.received_lines),
                    kL2PerLine * requested * blocks_loading);
}

// What c and the activation add to a strip.
double fused_strip_time(const Shape& shape, const Plan& plan) {
  const double source = kSourceStripPerByte * shape.c_bytes;
  const double activation = shape.smooth_activation ? kActivationStrip : 0;
  return (source + activation) * (plan.pingpong ? kPingpongFusedFactor : 1) *
         (plan.consumer.fills_registers() ? kFullRegistersFactor : 1);
}

double worker_time(const Shape& shape, const Plan& plan, const Load& load, double k_block) {
  const auto strips_over = [](int tile, int64_t size) {
    return static_cast<double>(ceil_div(std::min<int64_t>(tile, size), kMmaRows));
  };
  const double strips =
      strips_over(plan.consumer.rows, shape.m) * strips_over(plan.tile_cols(), shape.n);
  const bool has_narrow_strip = plan.tile_cols() % kMmaRows != 0 && shape.n > plan.tile_cols();
  const double elementwise =
      shape.out_bytes == 2 ? kElementwiseStripFactor : kElementwiseFp32StripFactor;
  const double store = strips * kStrip * shape.out_bytes / 2 *
                           (shape.out_by_vector && !plan.swapped ? 1 : elementwise) +
                       (has_narrow_strip ? kNarrowStrip * plan.consumer.rows / kMmaRows : 0) +
                       strips * fused_strip_time(shape, plan);
  const double items = load.whole_tiles + load.pieces;
  const double loops = load.worker_k_blocks * k_block;
  const double rest =
      load.whole_tiles * store + load.pieces * strips * kPartialStrip + items * kTile;
  // Ping-pong hides all but the last epilogue, unless the consumers themselves are the limit.
  const double time =
      plan.pingpong ? std::max(loops + rest / items, (loops + rest) * std::ceil(items / 2) / items)
                    : loops + rest;
  return time *
         (1 +
          (plan.compact ? kCrowdingShare * std::min(load.active_blocks / shape.sm_count, 1.0) : 0));
}

double memory_time(const Shape& shape, const Plan& plan, const Load& load) {
  const int64_t rows = std::min<int64_t>(plan.tile_rows(), shape.m) * plan.cluster_rows;
  const int64_t cols = std::min<int64_t>(plan.tile_cols(), shape.n) * plan.cluster_cols;
  const double unique = operand_bytes(shape, shape.m + shape.n);
  const double shared =
      operand_bytes(shape, (shape.n > cols ? shape.m : 0) + (shape.m > rows ? shape.n : 0));
  const double loaded =
      load.tiles * load.k_blocks * kBlockKBytes * static_cast<double>(rows + cols);
  const double reread_share =
      (unique > kL2Bytes ? kRereadShare : 0) +
      (unique > kL2Bytes / 2 ? kStreamKRereadShare * load.streamed_share : 0);
  const double read = unique + (unique > kL2Bytes / 4 ? kSecondCopyShare * shared : 0) +
                      reread_share * std::max(loaded - unique, 0.0);
  const double written = (shape.out_bytes + shape.c_bytes) * static_cast<double>(shape.batch) *
                         static_cast<double>(shape.m * shape.n);
  const bool is_bunched = plan.cluster_size() > 1 && 2 * load.active_blocks <= shape.sm_count;
  return (kReadPerByte * read + kWritePerByte * written) * (1 + (is_bunched ? kBunchedShare : 0));
}

double finish_time(const Shape& shape, const Plan& plan, const Load& load) {
  if (load.partial_tiles == 0) return 0;
  const auto elements =
      static_cast<double>(plan.cluster_size() * std::min<int64_t>(plan.tile_rows(), shape.m) *
                          std::min<int64_t>(plan.tile_cols(), shape.n));
  const bool scatters = plan.swapped && shape.n > kMmaRows;
  const double split_tiles = load.tiles * (plan.stream_k ? load.streamed_share : 1);
  return kFinishLaunch + elements * (kFinishPerPartial * load.partial_tiles +
                                     (scatters ? kFinishPerScattered * split_tiles : 0));
}

}  // namespace

double estimate_time(const Shape& given, const Plan& plan) {
  const Shape shape = plan.swapped ? given.swapped() : given;
  const Load load(shape, plan);
  const OperandLoad a(shape.a, plan.tile_rows(), shape.m, shape.math);
  const OperandLoad b(shape.b, plan.tile_cols(), shape.n, shape.math);
  const double worker = worker_time(shape, plan, load, k_block_time(shape, plan, load, a, b));

  const bool overlaps = plan.compact || 2 * load.active_blocks <= shape.sm_count;
  const double start = kLaunch + (overlaps ? 0 : kLaunchWithoutOverlap) +
                       kFillPerLine * (a.staged_lines + b.staged_lines);
  return start + overlapped(worker, memory_time(shape, plan, load)) +
         finish_time(shape, plan, load);
}

}  // namespace torch_ext::gemm
