// Lists the light plans that make sense for a shape, and takes the cheapest.
#include "kernels/gemm/light/plan.h"

#include <bit>
#include <climits>
#include <tuple>

#include "kernels/gemm/cost.h"
#include "kernels/gemm/light/cost.h"
#include "kernels/gemm/plan_cache.h"

namespace torch_ext::gemm::light {
namespace {

constexpr int64_t kMaxPartialBytes = int64_t{8} << 20;
// Four such stages leave an SM room for two blocks of eight warps.
constexpr int kStageBytesPerWarp = 2816;

// Unsplit, and in slices that fill the device to several degrees.
void add_slices(const Shape& shape, Plan plan, std::vector<Plan>& plans) {
  const gemm::Shape& product = shape.product;
  const bool is_direct = plan.path == Path::Direct;
  const int64_t tiles = plan.count_tiles(product);
  if (tiles > INT_MAX - kMaxThreads) return;
  plans.push_back(plan);
  const int64_t blocks = is_direct ? tiles : ceil_div(tiles * plan.k_lanes, kMaxThreads);
  const int64_t sum_bytes = product.batch * product.m * product.n * std::max(shape.bytes, 4);
  const int64_t longest = product.k / plan.k_lanes / (is_direct ? mma_depth(shape.bytes) : 4);
  const auto add = [&](int64_t slices) {
    if (!is_direct || slices > kMaxClusterSize) {
      slices = std::min(slices, kMaxPartialBytes / sum_bytes);
    }
    slices = std::min(slices, longest);
    if (slices <= plan.slices) return;
    plan.slices = static_cast<int>(slices);
    plans.push_back(plan);
  };
  for (const int per_sm : {1, 2, 4}) {
    const int64_t filling = int64_t{per_sm} * product.sm_count / blocks;
    if (is_direct) add(std::min<int64_t>(filling, kMaxClusterSize));
    add(filling);
  }
}

void add_direct_plans(const Shape& shape, std::vector<Plan>& plans) {
  const auto& [m, n, k] = std::tie(shape.product.m, shape.product.n, shape.product.k);
  const bool is_small = m * n <= int64_t{4} * kWarpRows * kWarpRows;
  for (const int cols : kWarpCols) {
    // A narrower one would do the same work, or this one would read a too often.
    if (!has_warp_cols(cols, shape.bytes) || (cols < n && cols < 16)) continue;
    for (int rows = 1; rows <= kMaxWarps && rows / 2 * int64_t{kWarpRows} < m; rows *= 2) {
      for (int across = 1; across <= 4 && across / 2 * int64_t{cols} < n; across *= 2) {
        Plan plan{Path::Direct, kWarpRows, cols, rows, across};
        for (; plan.warps() <= kMaxWarps; plan.k_lanes *= 2) {
          if (plan.k_lanes / 2 * int64_t{mma_depth(shape.bytes)} >= k) break;
          if (plan.warps() >= 4 || is_small) add_slices(shape, plan, plans);
        }
      }
    }
    if (cols >= n) break;
  }
}

void add_stream_plans(const Shape& shape, std::vector<Plan>& plans) {
  const gemm::Shape& product = shape.product;
  // Beyond this, each value would be loaded many times.
  if (std::min({product.m, product.n, product.k}) > 32) return;
  for (const auto& [rows, cols] : kThreadTiles) {
    if ((rows > 1 && product.m == 1) || (cols > 1 && product.n == 1)) continue;
    for (int lanes = 1; lanes <= std::min<int64_t>(product.k, kMaxThreads); lanes *= 2) {
      // A thread's long sum would lose accuracy.
      if (product.k > 4096 * int64_t{lanes} && lanes < kMaxThreads) continue;
      add_slices(shape, {Path::Stream, rows, cols, 1, 1, lanes}, plans);
    }
  }
}

std::optional<Plan> cheapest_plan(const Shape& shape) {
  const gemm::Shape& product = shape.product;
  const double rival = shape.otherwise == Path::Hopper
                           ? gemm::estimate_time(product, gemm::choose_plan(product))
                           : estimate_cublas(shape);
  const auto [plan, time] = fastest_of(shape, candidate_plans(shape), rival);
  return time < rival ? std::optional(plan) : std::nullopt;
}

}  // namespace

bool Plan::has_kernel(int bytes) const {
  const auto is_power_of_two = [](int x) { return x > 0 && std::has_single_bit(0U + x); };
  if (slices < 1 || !is_power_of_two(row_warps) || !is_power_of_two(col_warps) ||
      !is_power_of_two(k_lanes)) {
    return false;
  }
  if (path == Path::Stream) {
    return std::ranges::count(kThreadTiles, std::array{rows, cols}) == 1 && warps() == k_lanes &&
           k_lanes <= kMaxThreads;
  }
  return path == Path::Direct && rows == kWarpRows && std::ranges::count(kWarpCols, cols) == 1 &&
         has_warp_cols(cols, bytes) && warps() <= kMaxWarps;
}

Staging::Staging(const Shape& shape, const Plan& plan) {
  const gemm::Shape& product = shape.product;
  const auto lines = [&](const OperandTraits& operand, int tile, int64_t size) {
    const int inside = static_cast<int>(std::min<int64_t>(tile, size));
    return operand.k_major ? StagedLines{tile, depth * shape.bytes}
                           : StagedLines{depth, inside * shape.bytes};
  };
  const auto bytes_at = [&](int values) {
    depth = values;
    a = lines(product.a, plan.tile_rows(), product.m);
    b = lines(product.b, plan.tile_cols(), product.n);
    return (a.count * a.most_vectors() + b.count * b.most_vectors()) * kVectorBytes;
  };
  const int64_t length = plan.slice_length(product.k, shape.bytes);
  int chosen = plan.k_lanes * mma_depth(shape.bytes);
  while (chosen < length && bytes_at(2 * chosen) <= kStageBytesPerWarp * plan.warps()) chosen *= 2;
  bytes_at(static_cast<int>(std::min<int64_t>(chosen, length)));
  stages = static_cast<int>(std::min<int64_t>(ceil_div(length, depth), kStages));
}

std::vector<Plan> candidate_plans(const Shape& shape) {
  const auto seen_by = [&](Path path) {
    return Plan{path}.swaps(shape.product.m, shape.product.n) ? shape.swapped() : shape;
  };
  std::vector<Plan> plans;
  if (shape.may_be_direct) add_direct_plans(seen_by(Path::Direct), plans);
  add_stream_plans(seen_by(Path::Stream), plans);
  return plans;
}

std::optional<Plan> choose_plan(const Shape& shape) {
  return cached<cheapest_plan>(shape, shape.product);
}

}  // namespace torch_ext::gemm::light
