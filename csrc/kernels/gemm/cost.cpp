// The planner's cost model: the time of the busiest block against the time that memory needs.
#include "kernels/gemm/cost.h"

namespace torch_ext::gemm {
namespace {

// What fits in L2 without evicting itself.
constexpr double kL2Bytes = 4e7;

// What the gathering warps take. No dense product shows it, so it is not fitted.
constexpr double kGatherPerLine = 0.004;

// An FP8 consumer waits for its products and then adds them up. The refit has no such products.
constexpr double kFp8ChainFactor = 1.6;

// A consumer that shifts waits for its products too, and reads a by twice as many instructions.
constexpr double kShiftFactor = 1.25;
constexpr double kShiftPerLine = 0.002;

// Of that many rows of a and columns of b.
double operand_bytes(const Shape& shape, int64_t lines) {
  return traits_of(shape.math).bytes() * static_cast<double>(shape.batch * shape.k) *
         static_cast<double>(lines);
}

// For a shape that is swapped if the plan is.
double packed_bytes(const Shape& shape, const Plan& plan) {
  return operand_bytes(shape, (shape.a.is_unaligned && !plan.shifts ? shape.m : 0) +
                                  (shape.b.is_unaligned ? shape.n : 0));
}

// One operand's part of one k block of one block.
struct OperandLoad {
  double staged_lines;
  double received_lines;
  double loaded_lines;
  double transposed_lines;

  OperandLoad(const CostConstants& cost, const OperandTraits& operand, int tile, int64_t size,
              Math math) {
    const int staged = operand_stage_bytes(tile, operand.k_major, math) / kBlockKBytes;
    const int64_t inside =
        std::min<int64_t>(staged, operand.k_major ? size : round_up(size, block_k(math)));
    const bool straddles = !operand.rows_on_lines || (staged != tile && size > tile);
    staged_lines = staged;
    received_lines = static_cast<double>(std::min<int64_t>(staged, size));
    loaded_lines = static_cast<double>(inside) * (straddles ? cost.straddling_factor : 1);
    transposed_lines = operand.k_major || !traits_of(math).converts ? 0 : received_lines;
  }
};

double expected_tiles(const Shape& shape, const Plan& plan) {
  const auto tiles = static_cast<double>(count_tiles(shape, plan));
  if (!shape.has_uneven_rows) return tiles;
  // A matrix's last tile is half empty on average. Two consumers of a band each skip half of that.
  const bool skips = !plan.pingpong && plan.cluster_rows == 1 && plan.consumer.rows == kMmaRows;
  const double waste = skips ? 0.25 : 0.5;
  const double rows = static_cast<double>(shape.m) / (plan.tile_rows() * plan.cluster_rows);
  return tiles / std::ceil(rows) * std::max(rows + waste, 1.0);
}

// How the schedule loads the device, and its busiest worker.
struct Load {
  double tiles, k_blocks;
  double whole_tiles = 0, partials = 0, worker_k_blocks = 0;
  double active_blocks = 0;
  double partial_tiles = 0;
  double streamed_fraction = 0;

  Load(const Shape& shape, const Plan& plan)
      : tiles(expected_tiles(shape, plan)), k_blocks(static_cast<double>(shape.k_blocks())) {
    const double workers = plan.workers(shape.sm_count);
    const double length = std::ceil(k_blocks / plan.split_k);
    double busy = tiles;
    if (const double tail = tiles - std::floor(tiles / workers) * workers;
        plan.stream_k && tail > 0) {
      const double share = std::ceil(tail * k_blocks / workers);
      const double shares = std::ceil(tail * k_blocks / share);
      whole_tiles = std::floor(tiles / workers);
      partials = std::fmod(k_blocks, share) > 0 ? 2 : 1;
      worker_k_blocks = share;
      partial_tiles = tail + shares;
      streamed_fraction = tail / tiles;
      busy = std::max(tiles, shares);
    } else if (length < k_blocks) {
      busy = partial_tiles = tiles * std::ceil(k_blocks / length);
      partials = std::ceil(busy / workers);
      worker_k_blocks = partials * length;
    } else {
      whole_tiles = std::ceil(tiles / workers);
    }
    worker_k_blocks += whole_tiles * k_blocks;
    active_blocks = std::min(busy, workers) * plan.cluster_size();
  }
};

// What the tensor cores and shared memory need for one k block.
double multiply_time(const CostConstants& cost, Math math, const Plan& plan, const OperandLoad& a,
                     const OperandLoad& b) {
  const double rows = plan.tile_rows();
  const double cols = plan.tile_cols();
  if (math == Math::Fp32) {
    // Six products, of half as many values of k.
    return overlapped(3 * cost.tensor_core_per_value * rows * cols,
                      cost.piece_chain_per_col * cols + cost.break_per_line * (rows + cols));
  }
  double chain = math == Math::Fp8 && plan.pingpong ? kFp8ChainFactor : 1;
  if (plan.shifts) chain = kShiftFactor;
  return overlapped(chain * cost.tensor_core_per_value * rows * cols,
                    cost.shared_memory_per_line * rows / kMmaRows * (kMmaRows + cols) +
                        (plan.shifts ? kShiftPerLine * rows : 0) +
                        cost.gather_a_per_line * a.transposed_lines +
                        cost.transpose_b_per_line * b.transposed_lines);
}

double k_block_time(const CostConstants& cost, const Shape& shape, const Plan& plan,
                    const Load& load, const OperandLoad& a, const OperandLoad& b) {
  const double per_sm = load.active_blocks > shape.sm_count ? 2 : 1;
  const double requested = a.loaded_lines / (shape.a.is_gathered ? 1 : plan.cluster_cols) +
                           b.loaded_lines / (shape.b.is_gathered ? 1 : plan.cluster_rows);
  const double blocks_loading =
      load.tiles * plan.cluster_size() * load.k_blocks / load.worker_k_blocks;
  // A line costs an SM about twice as much to take in as to ask for.
  const double ingest = cost.request_per_line * (requested + 2 * (a.loaded_lines + b.loaded_lines));
  const double received = cost.receive_per_line * (a.received_lines + b.received_lines);
  const double gathered =
      (shape.a.is_gathered ? a.staged_lines : 0) + (shape.b.is_gathered ? b.staged_lines : 0);
  return overlapped(kGatherPerLine * gathered, per_sm * multiply_time(cost, shape.math, plan, a, b),
                    cost.loader_turn, per_sm * ingest, per_sm * received,
                    cost.l2_per_line * requested * blocks_loading);
}

// One consumer's epilogue, and its store of a partial.
std::pair<double, double> store_times(const CostConstants& cost, const Shape& shape,
                                      const Plan& plan) {
  const int64_t bands = ceil_div(std::min<int64_t>(plan.consumer.rows, shape.m), kMmaRows);
  const int64_t cols = std::min<int64_t>(plan.tile_cols(), shape.n);
  const auto strips = static_cast<double>(bands * ceil_div(cols * shape.out_bytes, kLineBytes));
  const double squares = static_cast<double>(bands * round_up(cols, 32)) / kMmaRows;
  const double by_rows = shape.out_by_vector ? 0 : cost.store_unaligned;
  const double extras = (plan.swapped ? cost.store_by_element : by_rows) +
                        cost.load_c_per_byte * shape.c_bytes +
                        (shape.smooth_activation ? cost.smooth_activation : 0);
  const double factor = plan.consumer.fills_registers() ? cost.full_registers_factor : 1;
  const bool has_narrow_strip = shape.n > cols && cols * shape.out_bytes % kLineBytes != 0;
  const double narrow = has_narrow_strip ? cost.narrow_strip * static_cast<double>(bands) : 0;
  return {strips * cost.strip + narrow + squares * extras * factor, squares * cost.store_partial};
}

double worker_time(const CostConstants& cost, const Shape& shape, const Plan& plan,
                   const Load& load, double k_block) {
  const auto [own_store, store_partial] = store_times(cost, shape, plan);
  const auto tile_values = static_cast<double>(std::min<int64_t>(plan.tile_rows(), shape.m) *
                                               std::min<int64_t>(plan.tile_cols(), shape.n));
  const double store = overlapped(
      own_store, cost.l2_write_per_byte * load.active_blocks * tile_values * shape.out_bytes);
  const double items = load.whole_tiles + load.partials;
  const double loops = load.worker_k_blocks * k_block;
  const double rest = load.whole_tiles * store + load.partials * store_partial + items * cost.tile;
  // Ping-pong hides all but the last epilogue, unless the consumers themselves are the limit.
  const double time =
      plan.pingpong ? std::max(loops + rest / items, (loops + rest) * std::ceil(items / 2) / items)
                    : loops + rest;
  return time * (1 + (plan.compact ? cost.doubling_up_fraction *
                                         std::min(load.active_blocks / shape.sm_count, 1.0)
                                   : 0));
}

double memory_time(const CostConstants& cost, const Shape& shape, const Plan& plan,
                   const Load& load) {
  const int64_t rows = std::min<int64_t>(plan.tile_rows(), shape.m) * plan.cluster_rows;
  const int64_t cols = std::min<int64_t>(plan.tile_cols(), shape.n) * plan.cluster_cols;
  const double unique = operand_bytes(shape, shape.m + shape.n);
  const double loaded =
      load.tiles * load.k_blocks * kBlockKBytes * static_cast<double>(rows + cols);
  const double reread_fraction =
      (unique > kL2Bytes ? cost.reread_fraction : 0) +
      (unique > kL2Bytes / 2 ? cost.reread_fraction * load.streamed_fraction : 0);
  const double read = unique + reread_fraction * std::max(loaded - unique, 0.0);
  const double written = (shape.out_bytes + shape.c_bytes) * static_cast<double>(shape.batch) *
                         static_cast<double>(shape.m * shape.n);
  const bool is_bunched = plan.cluster_size() > 1 && 2 * load.active_blocks <= shape.sm_count;
  return (cost.read_per_byte * read + cost.write_per_byte * written) *
         (1 + (is_bunched ? cost.bunching_fraction : 0));
}

double finish_time(const CostConstants& cost, const Shape& shape, const Plan& plan,
                   const Load& load) {
  if (load.partial_tiles == 0) return 0;
  const auto elements =
      static_cast<double>(plan.cluster_size() * std::min<int64_t>(plan.tile_rows(), shape.m) *
                          std::min<int64_t>(plan.tile_cols(), shape.n));
  const bool scatters = plan.swapped && shape.n > kMmaRows;
  const double split_tiles = load.tiles * (plan.stream_k ? load.streamed_fraction : 1);
  return cost.finish_launch +
         elements * (cost.finish_per_partial_value * load.partial_tiles +
                     (scatters ? cost.finish_per_scattered_value * split_tiles : 0));
}

}  // namespace

double estimate_time(const Shape& given, const Plan& plan, const CostConstants& cost) {
  Shape shape = plan.swapped ? given.swapped() : given;
  if (plan.shifts) shape.a.rows_on_lines = false;
  const Load load(shape, plan);
  const OperandLoad a(cost, shape.a, plan.tile_rows(), shape.m, shape.math);
  const OperandLoad b(cost, shape.b, plan.tile_cols(), shape.n, shape.math);
  const double worker =
      worker_time(cost, shape, plan, load, k_block_time(cost, shape, plan, load, a, b));

  const bool overlaps = plan.compact || 2 * load.active_blocks <= shape.sm_count;
  const double start = cost.launch + (overlaps ? 0 : cost.exposed_setup) +
                       (plan.cluster_size() > 1 ? cost.cluster_setup : 0) +
                       cost.first_fill_per_line * (a.staged_lines + b.staged_lines);
  const double packed = packed_bytes(shape, plan);
  return (packed > 0 ? estimate_pass(2 * packed, cost) : 0) + start +
         overlapped(worker, memory_time(cost, shape, plan, load)) +
         finish_time(cost, shape, plan, load);
}

double memory_penalty(const Shape& given, const Plan& plan) {
  const Shape shape = plan.swapped ? given.swapped() : given;
  // What a call may take beside its result.
  const double allowance =
      (16 << 20) + 0.5 * shape.out_bytes * static_cast<double>(shape.batch * shape.m * shape.n);
  const double partials = shape.split_k > 0 ? 0 : Load(shape, plan).partial_tiles;
  const double workspace =
      partials * sizeof(float) * plan.cluster_size() * plan.tile_rows() * plan.tile_cols();
  return packed_bytes(shape, plan) + workspace > allowance ? 1.3 : 1;
}

double estimate_pass(double bytes, const CostConstants& cost) {
  return cost.finish_launch + cost.read_per_byte * bytes;
}

}  // namespace torch_ext::gemm
