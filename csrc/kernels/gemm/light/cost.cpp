// The light kernels' cost model: the work of an SM, the latency of a block, and memory.
#include "kernels/gemm/light/cost.h"

#include "kernels/gemm/cost.h"

namespace torch_ext::gemm::light {
namespace {

// The sizes of one plan's work.
struct Work {
  double batch, m, n, k, bytes, sms;
  double length, slices, tiles;
  // Of a tile, inside the result.
  double rows, cols;

  Work(const Shape& shape, const Plan& plan)
      : batch(static_cast<double>(shape.product.batch)),
        m(static_cast<double>(shape.product.m)),
        n(static_cast<double>(shape.product.n)),
        k(static_cast<double>(shape.product.k)),
        bytes(shape.bytes),
        sms(shape.product.sm_count),
        length(std::min(static_cast<double>(plan.slice_length(shape.product.k, shape.bytes)), k)),
        slices(std::ceil(k / length)),
        tiles(static_cast<double>(plan.count_tiles(shape.product))),
        rows(std::min<double>(plan.tile_rows(), m)),
        cols(std::min<double>(plan.tile_cols(), n)) {}

  double operand_bytes(double side) const { return batch * side * k * bytes; }
  double results() const { return batch * m * n; }
};

double write_time(const CostConstants& cost, const Shape& shape, const Work& work) {
  return cost.write_per_byte * work.results() * (shape.product.out_bytes + shape.product.c_bytes);
}

// Of one value, beyond a plain store.
double epilogue_time(const CostConstants& cost, const gemm::Shape& product) {
  return (product.c_bytes > 0 ? cost.busy_per_addend : 0) +
         (product.smooth_activation ? cost.busy_per_smooth_result : 0);
}

double finish_time(const CostConstants& cost, const Work& work) {
  return cost.finish_launch + cost.finish_per_partial_value * work.results() * work.slices;
}

// Of one SM. Its shared memory or its registers run out first.
double resident_blocks(const Shape& shape, const Plan& plan, const Staging& staging) {
  const auto bytes = [](const StagedLines& x) { return x.count * x.most_vectors() * kVectorBytes; };
  const int sums = plan.warps() * kWarpRows * (plan.cols + 4) * std::max(shape.bytes, 4);
  const int shared = std::max(staging.stages * (bytes(staging.a) + bytes(staging.b)), sums) + 1536;
  const int warps = direct_blocks_per_sm(plan.cols, shape.bytes) * kMaxWarps;
  return std::max(std::min(227 * 1024 / shared, warps / plan.warps()), 1);
}

Times direct_time(const CostConstants& cost, const Shape& shape, const Plan& plan) {
  const gemm::Shape& product = shape.product;
  const Work work(shape, plan);
  const Staging staging(shape, plan);
  const double stages = std::ceil(work.length / staging.depth);
  const double steps = std::ceil(work.length / mma_depth(shape.bytes));
  const double threads = plan.warps() * kWarpSize;
  const bool has_cluster = work.slices > 1 && work.slices <= kMaxClusterSize;

  double vectors = 0;
  double l2_bytes = 0;
  double memory = write_time(cost, shape, work);
  const auto add_operand = [&](const StagedLines& lines, const OperandTraits& operand,
                               double inside, double side) {
    const bool k_major = operand.k_major;
    const double count = k_major ? inside : lines.count;
    const bool is_whole_row = (k_major ? work.k : side) * work.bytes <= lines.bytes;
    vectors += stages * count * (lines.most_vectors() - (operand.is_unaligned ? 0 : 1));
    l2_bytes += stages * count * (lines.bytes + cost.l2_line_bytes);
    memory += cost.read_per_byte * work.operand_bytes(side) *
              (1 + (is_whole_row ? 0 : cost.memory_line_bytes / lines.bytes));
  };
  add_operand(staging.a, product.a, work.rows, work.m);
  add_operand(staging.b, product.b, work.cols, work.n);

  // Of one warp and one step.
  const double loads = (kWarpRows + plan.cols) / (shape.bytes == 4 ? 4.0 : 2.0);
  const double wide_products = shape.bytes == 2 ? 0 : plan.cols / 4.0;
  const double warp_steps =
      steps * std::ceil(work.rows / kWarpRows) * std::ceil(work.cols / plan.cols);
  const double results = work.rows * work.cols / (has_cluster ? work.slices : 1);
  const double busy =
      plan.warps() * (cost.busy_per_warp + cost.busy_per_staged_col * plan.cols) +
      vectors * cost.busy_per_vector +
      warp_steps * (loads * cost.busy_per_load + wide_products * cost.busy_per_wide_product) +
      results * (cost.busy_per_result + epilogue_time(cost, product) +
                 (product.out_by_vector ? 0 : cost.busy_per_scattered_result));
  const double chain =
      cost.chain_per_block + stages * cost.chain_per_stage +
      vectors / threads * cost.chain_per_vector +
      std::ceil(steps / plan.k_lanes) *
          (loads * cost.chain_per_load + wide_products * cost.chain_per_wide_product) +
      results / threads * cost.chain_per_result +
      (has_cluster ? cost.cluster_launch + cost.cluster_per_value * work.rows * work.cols : 0);

  const double blocks = work.tiles * work.slices;
  // Clusters leave some SMs over.
  const double per_sm = std::ceil(blocks / (work.slices > 2 && has_cluster ? 0.9 : 1) / work.sms);
  const double waves = std::ceil(per_sm / resident_blocks(shape, plan, staging));
  // Of b, which has the thinner side.
  const double sharers =
      std::min(std::ceil(work.m / work.rows), work.sms * resident_blocks(shape, plan, staging));
  Times t{per_sm * busy,
          blocks * l2_bytes * cost.l2_per_byte,
          product.memory_slowness() * memory,
          waves * chain,
          work.slices > kMaxClusterSize ? finish_time(cost, work) : 0,
          blocks,
          waves,
          stages};
  t.total = cost.direct_launch + cost.queue_per_block * sharers +
            overlapped(t.busy, t.cache, t.memory, t.chain) + t.finish;
  return t;
}

// How so many threads spread over k, tiles of columns and of rows, and matrices, in that order.
struct Spread {
  std::array<double, 4> counts;

  Spread(const Work& work, const Plan& plan, int threads)
      : counts{1.0 * plan.k_lanes, std::ceil(work.n / plan.cols), std::ceil(work.m / plan.rows),
               work.batch} {
    double left = threads;
    for (double& count : counts) {
      count = std::min(count, left);
      left /= count;
    }
  }

  // The cache lines that one access touches, given the bytes between neighbours of each kind.
  double lines(const std::array<double, 4>& steps) const {
    double span = 0;
    double apart = 1;
    for (size_t i = 0; i < counts.size(); ++i) {
      if (steps[i] < kLineBytes) {
        span += (counts[i] - 1) * steps[i];
      } else {
        apart *= counts[i];
      }
    }
    return std::min<double>(apart * (1 + span / kLineBytes), kWarpSize);
  }
};

// What a block takes from L2 in one step. A piece of a row comes with the rest of its sectors.
double bytes_per_step(const gemm::Shape& product, const Work& work, const Plan& plan) {
  const auto [lanes, col_tiles, row_tiles, matrices] = Spread(work, plan, kMaxThreads).counts;
  const auto bytes_of = [&](bool k_major, double side, double covered) {
    const bool is_piece = !k_major && covered < side;
    return std::min(covered, side) * work.bytes + (is_piece ? kSectorBytes - work.bytes : 0);
  };
  return lanes * matrices *
         (bytes_of(product.a.k_major, work.m, row_tiles * plan.rows) +
          bytes_of(product.b.k_major, work.n, col_tiles * plan.cols));
}

Times stream_time(const CostConstants& cost, const Shape& shape, const Plan& plan) {
  const gemm::Shape& product = shape.product;
  const Work work(shape, plan);
  const Spread spread(work, plan, kWarpSize);
  // Between neighbouring threads. It expects a plain result, whose unaligned columns interleave.
  const int col_step = product.out_by_vector || !plan.may_interleave() ? plan.cols : 1;
  const auto lines_of = [&](bool k_major, double side, int tile, size_t along) {
    std::array<double, 4> steps{(k_major ? 1 : side) * work.bytes, 0, 0,
                                side * work.k * work.bytes};
    steps[along] = (along == 1 ? col_step : tile) * (k_major ? work.k : 1) * work.bytes;
    return tile * spread.lines(steps);
  };
  const double out_bytes = product.out_bytes;
  const double stored_lines = work.rows * (product.out_by_vector ? 1 : work.cols) *
                              spread.lines({0, col_step * out_bytes, plan.rows * work.n * out_bytes,
                                            work.m * work.n * out_bytes});

  const double steps = std::ceil(work.length / plan.k_lanes);
  const double padded_steps = steps <= kFewSteps ? steps : std::ceil(steps / 4) * 4;
  const double sums = plan.rows * plan.cols;
  const double issue = cost.stream_per_warp + work.rows * cost.stream_per_row +
                       kWarpSize * work.rows * work.cols * epilogue_time(cost, product) +
                       std::log2(plan.k_lanes) * sums * cost.stream_per_shuffle +
                       steps * (plan.rows + plan.cols) * cost.stream_per_load +
                       padded_steps * sums * cost.stream_per_product;
  const double cache = steps * cost.stream_per_line *
                           (lines_of(product.a.k_major, work.m, plan.rows, 2) +
                            lines_of(product.b.k_major, work.n, plan.cols, 1)) +
                       stored_lines * cost.stream_per_stored_line;
  const double depth = stream_depth(plan.rows, plan.cols, shape.bytes);
  const double rounds = std::floor(steps / depth) + std::ceil(std::fmod(steps, depth) / 4);
  const double chain = rounds * cost.stream_chain_per_round +
                       steps * (plan.rows + plan.cols) * cost.stream_chain_per_load +
                       std::log2(plan.k_lanes) * sums * cost.stream_chain_per_shuffle +
                       work.rows * cost.stream_chain_per_row;

  const double all_warps = std::ceil(work.tiles * work.slices * plan.k_lanes / kWarpSize);
  const double warps = std::min(std::ceil(all_warps / kMaxWarps / work.sms) * kMaxWarps, all_warps);
  const double resident = stream_blocks_per_sm(plan.rows, shape.bytes) * kMaxWarps;
  const double per_byte = shape.bytes == 2 ? cost.stream_read_per_byte : cost.read_per_byte;
  const double memory =
      product.memory_slowness() *
      (per_byte * work.operand_bytes(work.m + work.n) + write_time(cost, shape, work));
  const double fetch = cost.stream_per_fetched_byte * std::ceil(warps / kMaxWarps) * steps *
                       bytes_per_step(product, work, plan);
  const double waves = std::ceil(warps / resident);
  Times t{warps * issue,
          overlapped(fetch, warps * cache),
          memory,
          waves * chain,
          work.slices > 1 ? finish_time(cost, work) : 0,
          std::ceil(all_warps / kMaxWarps),
          waves,
          steps};
  t.total = cost.stream_launch + overlapped(t.busy, t.cache, t.memory, t.chain) + t.finish;
  return t;
}

}  // namespace

Times model_times(const Shape& given, const Plan& plan, const CostConstants& cost) {
  const Shape shape = plan.swaps(given.product.m, given.product.n) ? given.swapped() : given;
  return (plan.path == Path::Direct ? direct_time : stream_time)(cost, shape, plan);
}

double estimate_cublas(const Shape& shape, const CostConstants& cost) {
  const gemm::Shape& product = shape.product;
  const Work work(shape, {});
  const auto padded = [](double side, double tile) { return std::ceil(side / tile) * tile; };
  // The constant is for fp64, and tensor cores take 16 bits sixteen times as fast.
  const double products = work.batch * padded(work.m, 32) * padded(work.n, 32) *
                          padded(work.k, 16) / (shape.bytes == 2 ? 16 : 1);
  const double bytes = work.operand_bytes(work.m + work.n) + work.results() * product.out_bytes;
  // It splits a longer sum.
  const double chain = cost.cublas_per_k * std::min(work.k, 512.0) / (shape.bytes == 2 ? 4 : 1);
  return (cost.cublas_launch + chain) * static_cast<double>(shape.outer) +
         overlapped(cost.cublas_per_padded_product * products,
                    cost.cublas_per_byte * product.memory_slowness() * bytes);
}

}  // namespace torch_ext::gemm::light
