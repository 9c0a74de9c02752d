// The planner's cost model: the time of the busiest block against the time that memory needs.
#include "kernels/gemm/cost.h"

namespace torch_ext::gemm {
namespace {

// What fits in L2 without evicting itself.
constexpr double kL2Bytes = 4e7;

// Of that many rows of a and columns of b.
double operand_bytes(const Shape& shape, int64_t lines) {
  return traits_of(shape.math).bytes() * static_cast<double>(shape.batch * shape.k) *
         static_cast<double>(lines);
}

// For a shape that is swapped if the plan is.
Scratch copies_of(const Shape& shape, const Plan& plan) {
  const auto copy_of = [&](const OperandTraits& operand, int64_t side) {
    const int64_t cols = operand.k_major ? shape.k : side;
    const int64_t pitch = packed_row_elements(cols, traits_of(shape.math).bytes());
    return operand.is_unaligned
               ? operand_bytes(shape, side) * static_cast<double>(pitch) / static_cast<double>(cols)
               : 0;
  };
  return {plan.shifts ? 0 : copy_of(shape.a, shape.m), copy_of(shape.b, shape.n), 0};
}

double pack_time(const CostConstants& cost, const Shape& shape, const Plan& plan) {
  const double bytes = copies_of(shape, plan).copies();
  if (bytes == 0) return 0;
  const auto rows_of = [&](const OperandTraits& operand, int64_t side) {
    return operand.is_unaligned ? shape.batch * (operand.k_major ? side : shape.k) : 0;
  };
  const int64_t rows = (plan.shifts ? 0 : rows_of(shape.a, shape.m)) + rows_of(shape.b, shape.n);
  return cost.pack_launch + cost.pack_per_byte * shape.memory_slowness() * bytes +
         cost.pack_per_row * static_cast<double>(rows);
}

// One operand's part of one k block of one block.
struct OperandLoad {
  double staged_lines;
  double received_lines;
  double loaded_lines;
  double transposed_lines;
  bool has_tiny_rows;

  OperandLoad(const CostConstants& cost, const OperandTraits& operand, int tile, int64_t size,
              int64_t k, Math math, bool shifts = false) {
    const int staged = operand_stage_bytes(tile, operand.k_major, math) / kBlockKBytes;
    // The boxes of an operand that shifts do not stop at its edge.
    const int64_t needed = shifts ? staged : operand.k_major ? size : round_up(size, block_k(math));
    const int64_t inside = std::min<int64_t>(staged, needed);
    const bool straddles = !operand.rows_on_lines || (staged != tile && size > tile);
    const bool has_short_rows = !operand.k_major && size < block_k(math);
    const int64_t row_bytes = (operand.k_major ? k : size) * traits_of(math).bytes();
    const bool splits_sectors =
        !operand.rows_on_lines && (shifts || round_up(row_bytes, kVectorBytes) % kSectorBytes != 0);
    has_tiny_rows = row_bytes <= kVectorBytes;
    staged_lines = staged;
    received_lines = static_cast<double>(std::min<int64_t>(staged, size));
    loaded_lines = static_cast<double>(inside) * (straddles ? cost.straddling_factor : 1) *
                   (has_short_rows ? cost.short_row_factor : 1) *
                   (splits_sectors ? cost.split_sector_factor : 1);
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
    } else if (plan.sums_in_cluster) {
      busy = tiles * plan.split_k;
      whole_tiles = 1;
      worker_k_blocks = length - k_blocks;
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
                      cost.piece_chain_per_col * cols + cost.break_per_line * (rows + cols) +
                          (plan.shifts ? cost.shift_fp32_per_line * rows : 0));
  }
  double chain = math == Math::Fp8 && plan.pingpong ? cost.fp8_chain_factor : 1;
  if (plan.shifts) chain = cost.shift_factor;
  // A tf32 consumer's steps form a chain, which only a second consumer overlaps.
  const double waiting =
      math == Math::Tf32 ? cost.tf32_chain + cost.tensor_core_per_value * plan.consumer.rows * cols
                         : 0;
  return overlapped(waiting, chain * cost.tensor_core_per_value * rows * cols,
                    cost.shared_memory_per_line * rows / kMmaRows * (kMmaRows + cols) +
                        (plan.shifts ? cost.shift_per_line * rows : 0) +
                        (plan.shifts ? 0 : cost.gather_a_per_line * a.transposed_lines) +
                        cost.transpose_b_per_line * b.transposed_lines);
}

KBlockTimes k_block_times(const CostConstants& cost, const Shape& shape, const Plan& plan,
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
  const double tensor = per_sm * multiply_time(cost, shape.math, plan, a, b);
  const double loading = overlapped(cost.gather_per_line * gathered, cost.loader_turn,
                                    per_sm * ingest, per_sm * received);
  const double l2 = cost.l2_per_line * (plan.sums_in_cluster ? cost.sliced_l2_factor : 1) *
                    requested * blocks_loading;
  return {tensor, loading, l2, overlapped(tensor, loading, l2)};
}

// One consumer's epilogue, and its store of a partial.
std::pair<double, double> store_times(const CostConstants& cost, const Shape& shape,
                                      const Plan& plan) {
  const int64_t bands = ceil_div(std::min<int64_t>(plan.consumer.rows, shape.m), kMmaRows);
  const int64_t cols = std::min<int64_t>(plan.tile_cols(), shape.n);
  const auto strips = static_cast<double>(bands * ceil_div(cols * shape.out_bytes, kLineBytes));
  const double squares = static_cast<double>(bands * round_up(cols, 32)) / kMmaRows;
  const double by_rows = shape.out_by_vector ? 0 : cost.store_unaligned;
  const bool transposes = plan.swapped && shape.out_by_vector && shape.out_bytes == 2 &&
                          shape.c_bytes == 0 && !shape.smooth_activation && !plan.sums_in_cluster &&
                          shape.math != Math::Fp8;
  const double by_columns = transposes                                  ? cost.store_transposed
                            : shape.out_by_vector && shape.c_bytes == 0 ? cost.store_by_columns
                                                                        : cost.store_by_element;
  const double extras = (plan.swapped ? by_columns : by_rows) +
                        (plan.swapped && shape.c_bytes > 0 ? cost.load_swapped_c : 0) +
                        (shape.smooth_activation ? cost.smooth_activation : 0);
  const double factor = plan.consumer.fills_registers() ? cost.full_registers_factor : 1;
  const bool has_narrow_strip =
      !plan.swapped && shape.n > cols && cols * shape.out_bytes % kLineBytes != 0;
  const double narrow = has_narrow_strip ? cost.narrow_strip * static_cast<double>(bands) : 0;
  return {strips * cost.strip + narrow +
              squares * (extras * factor + cost.load_c_per_byte * shape.c_bytes),
          squares * cost.store_partial};
}

double worker_time(const CostConstants& cost, const Shape& shape, const Plan& plan,
                   const Load& load, double k_block) {
  const auto [own_store, store_partial] = store_times(cost, shape, plan);
  const auto tile_values = static_cast<double>(std::min<int64_t>(plan.tile_rows(), shape.m) *
                                               std::min<int64_t>(plan.tile_cols(), shape.n));
  const double store =
      overlapped(own_store, cost.l2_write_per_byte * load.active_blocks * tile_values *
                                shape.out_bytes / plan.cluster_slices());
  const double items = load.whole_tiles + load.partials;
  const double loops = load.worker_k_blocks * k_block;
  const double rest = load.whole_tiles * store + load.partials * store_partial + items * cost.tile;
  // Ping-pong hides all but the last epilogue, unless the consumers themselves are the limit.
  const double time =
      plan.pingpong ? std::max(loops + rest * (1 + cost.pingpong_fraction * (items - 1)) / items,
                               (loops + rest) * std::ceil(items / 2) / items)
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
  const auto crossing = [&](int64_t side, int64_t other_side, int64_t span) {
    return other_side > span ? operand_bytes(shape, side) : 0;
  };
  const double read = unique +
                      cost.crossing_fraction *
                          (crossing(shape.m, shape.n, cols) + crossing(shape.n, shape.m, rows)) +
                      reread_fraction * std::max(loaded - unique, 0.0);
  const double written = (shape.out_bytes + shape.c_bytes) * static_cast<double>(shape.batch) *
                         static_cast<double>(shape.m * shape.n);
  const double idle = std::max(1 - load.active_blocks / shape.sm_count, 0.0);
  // Of the rows of the result, as they lie in memory.
  const int64_t length = plan.swapped ? shape.m : shape.n;
  const int64_t piece = plan.swapped ? rows : cols;
  const bool is_whole_row = piece >= length;
  const double piece_bytes = length * shape.out_bytes % kSectorBytes == 0 ? cost.written_piece_bytes
                                                                          : cost.split_piece_bytes;
  const double per_written =
      cost.write_per_byte *
          (1 + (is_whole_row ? 0 : piece_bytes / static_cast<double>(piece * shape.out_bytes))) +
      (shape.out_by_vector ? 0 : cost.unaligned_write_per_byte);
  return shape.memory_slowness() * (cost.read_per_byte * read + per_written * written) *
         (1 + cost.idle_fraction * idle);
}

// Many requests for the same few bytes hold up all other traffic.
double fragment_time(const CostConstants& cost, const Shape& shape, const Plan& plan,
                     const Load& load, const OperandLoad& a, const OperandLoad& b) {
  const double of_a = plan.cluster_rows * a.loaded_lines;
  const double of_b = plan.cluster_cols * b.loaded_lines;
  const bool is_shared = plan.shifts && shape.m <= plan.tile_rows() && shape.batch == 1;
  const double per_a = a.has_tiny_rows ? cost.tiny_row : is_shared ? cost.shared_shifted_row : 0;
  return load.tiles * load.k_blocks * (per_a * of_a + (b.has_tiny_rows ? cost.tiny_row * of_b : 0));
}

double finish_time(const CostConstants& cost, const Shape& shape, const Plan& plan,
                   const Load& load) {
  if (plan.sums_in_cluster) {
    const auto values =
        static_cast<double>(std::min<int64_t>(plan.tile_rows(), shape.m) * plan.tile_cols());
    const int cols_of_warp = plan.consumer.rows / kMmaRows * plan.tile_cols();
    return cost.cluster_sum + cost.cluster_sum_per_slice * plan.split_k +
           cost.cluster_sum_per_col * cols_of_warp * (plan.split_k - 1) +
           cost.cluster_sum_per_value * values * (1 - 1.0 / plan.split_k);
  }
  if (load.partial_tiles == 0) return 0;
  const auto elements =
      static_cast<double>(plan.cluster_size() * std::min<int64_t>(plan.tile_rows(), shape.m) *
                          std::min<int64_t>(plan.tile_cols(), shape.n));
  return cost.finish_launch + elements * cost.finish_per_partial_value * load.partial_tiles;
}

// For a shape that is swapped if the plan is.
Scratch scratch_under(const Shape& shape, const Plan& plan, const Load& load) {
  Scratch scratch = copies_of(shape, plan);
  const double tiles = shape.split_k > 0 ? 0 : load.partial_tiles;
  scratch.partials =
      tiles * sizeof(float) * plan.cluster_size() * plan.tile_rows() * plan.tile_cols();
  return scratch;
}

// Running in parts makes large copies small, and leaves the partials. If that is not enough, the
// plan is a last resort.
double memory_penalty(const CostConstants& cost, const Shape& shape, const Scratch& scratch,
                      double time) {
  const double kept = std::min(scratch.copy_of_a, kLeastCopiedBytes) +
                      std::min(scratch.copy_of_b, kLeastCopiedBytes);
  if (scratch.partials + kept + (kept > 0 ? kAllocatorSlack : 0) > shape.allowance()) {
    return 3 * time;
  }
  if (scratch.total() <= shape.allowance()) return 0;
  return cost.parts_fraction * time + cost.parts_per_copied_byte * scratch.copies();
}

}  // namespace

Times model_times(const Shape& given, const Plan& plan, const CostConstants& cost) {
  Shape shape = plan.swapped ? given.swapped() : given;
  if (plan.shifts) shape.a.rows_on_lines = false;
  const Load load(shape, plan);
  const OperandLoad a(cost, shape.a, plan.tile_rows(), shape.m, shape.k, shape.math, plan.shifts);
  const OperandLoad b(cost, shape.b, plan.tile_cols(), shape.n, shape.k, shape.math);
  const KBlockTimes k_block = k_block_times(cost, shape, plan, load, a, b);
  const double worker = worker_time(cost, shape, plan, load, k_block.total);

  const bool overlaps = (plan.compact ? 1 : 2) * load.active_blocks <= shape.sm_count;
  const double start =
      cost.launch + (overlaps ? 0 : cost.exposed_setup) +
      (plan.shifts ? cost.shift_setup + cost.shift_setup_alone / plan.cluster_cols : 0) +
      (traits_of(shape.math).converts ? cost.conversion_setup : 0) +
      cost.first_fill_per_line * (a.staged_lines + b.staged_lines);
  const double memory =
      memory_time(cost, shape, plan, load) + fragment_time(cost, shape, plan, load, a, b);
  Times t{pack_time(cost, shape, plan),
          start,
          worker,
          memory,
          finish_time(cost, shape, plan, load),
          k_block,
          load.worker_k_blocks,
          load.whole_tiles + load.partials,
          load.active_blocks,
          load.tiles};
  const double time = t.pack + start + overlapped(worker, memory) + t.finish;
  t.penalty = memory_penalty(cost, shape, scratch_under(shape, plan, load), time);
  t.total = time + t.penalty;
  return t;
}

Scratch scratch_of(const Shape& given, const Plan& plan) {
  const Shape shape = plan.swapped ? given.swapped() : given;
  Scratch scratch = scratch_under(shape, plan, Load(shape, plan));
  if (plan.swapped) std::swap(scratch.copy_of_a, scratch.copy_of_b);
  return scratch;
}

double estimate_pass(const Shape& shape, double bytes, const CostConstants& cost) {
  return cost.finish_launch + cost.read_per_byte * shape.memory_slowness() * bytes;
}

}  // namespace torch_ext::gemm
