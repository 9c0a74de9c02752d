// The planner: lists the plans that make sense for a shape, and takes the cheapest.
#include "kernels/gemm/plan.h"

#include "kernels/gemm/cost.h"
#include "kernels/gemm/plan_cache.h"

namespace torch_ext::gemm {
namespace {

// Half an SM holds too few stages for a longer main loop.
constexpr int64_t kMaxCompactK = 256;
constexpr int64_t kMinKBlocksToSplit = 8;
// Beyond this many waves, the last one gains less than the second launch costs.
constexpr int64_t kMaxStreamKWaves = 4;

bool has_idle_blocks(const Shape& shape, const Plan& plan) {
  return shape.m <= plan.cluster_rows / 2 * int64_t{plan.tile_rows()} ||
         shape.n <= plan.cluster_cols / 2 * int64_t{plan.tile_cols()};
}

// A smaller tile or cluster would do the same work.
bool is_oversized(const Shape& shape, const Plan& plan) {
  const int rows = plan.tile_rows();
  const int cols = plan.tile_cols();
  const auto count_of = [&](int width) { return ceil_div(shape.n, width * plan.cluster_cols); };
  const auto is_narrower_cover = [&](const ConsumerShape& other) {
    if (!shape.has_kernel(other) || other.cols >= cols) return false;
    // A width of whole lines may make up for what it wastes.
    return shape.n <= other.cols || (cols % 64 != 0 && other.rows == plan.consumer.rows &&
                                     Plan{other, false, plan.cluster_rows}.can_multicast() &&
                                     count_of(other.cols) == count_of(cols));
  };
  return has_idle_blocks(shape, plan) || (rows > kMmaRows && 2 * shape.m <= rows) ||
         std::ranges::any_of(kConsumerShapes, is_narrower_cover);
}

bool can_gather(const Shape& shape, const Plan& plan) {
  if (shape.gathers() && !plan.consumer.may_gather()) return false;
  // The gathering warps hold the sources of no more than two boxes of rows.
  return !shape.a.is_gathered || !shape.a.k_major || plan.tile_rows() <= 2 * kMmaRows;
}

// Leaves out what the estimate favours there, and never proves the fastest: ping-pong that gathers
// along the sum, and clusters of four.
bool suits_groups(const Shape& shape, const Plan& plan) {
  if (shape.gathers() && !shape.a.k_major && plan.pingpong && shape.m > kMmaRows) return false;
  return plan.cluster_size() < 4 || !(shape.has_uneven_rows || shape.gathers());
}

// The rounding error of an fp32 sum grows with its length. For a thin product cuBLAS adds in a
// tree, and short slices keep us as accurate; they cost little there.
bool needs_short_slices(const Shape& shape) {
  return shape.math == Math::Fp32 && std::min(shape.m, shape.n) <= 32;
}

int64_t fewest_slices(const Shape& shape) {
  constexpr int64_t kMaxSliceK = 4096;
  constexpr int64_t kMaxSlices = 64;
  return needs_short_slices(shape) ? std::min(ceil_div(shape.k, kMaxSliceK), kMaxSlices) : 1;
}

// A block then has a single tile, so all must run at once.
void add_splits_in_cluster(const Shape& shape, Plan plan, std::vector<Plan>& plans) {
  plan.sums_in_cluster = true;
  for (plan.split_k = 2; plan.suits(shape.math); plan.split_k *= 2) {
    const bool has_idle_slice =
        (plan.split_k - 1) * ceil_div(shape.k_blocks(), plan.split_k) >= shape.k_blocks();
    if (plan.split_k >= fewest_slices(shape) && !has_idle_slice &&
        count_tiles(shape, plan) * plan.split_k <= plan.workers(shape.sm_count) &&
        plan.launched_cluster_size() <= shape.sm_count) {
      plans.push_back(plan);
    }
  }
}

void add_splits(const Shape& shape, Plan plan, std::vector<Plan>& plans) {
  const int64_t fewest = fewest_slices(shape);
  plan.split_k = shape.split_k > 0 ? shape.split_k : static_cast<int>(fewest);
  const int64_t tile_bytes =
      int64_t{sizeof(float)} * plan.tile_rows() * plan.tile_cols() * plan.cluster_size();
  if (tile_bytes * plan.split_k <= kMaxWorkspaceBytes) plans.push_back(plan);
  const int64_t k_blocks = shape.k_blocks();
  if (shape.split_k > 0 || k_blocks < kMinKBlocksToSplit) return;
  add_splits_in_cluster(shape, plan, plans);

  // Splits that fill the last wave, or half of the SMs.
  const int64_t tiles = count_tiles(shape, plan);
  const int64_t workers = plan.workers(shape.sm_count);
  const int64_t filling = round_up(tiles * fewest, workers) / tiles;
  for (const int64_t slices : {filling, workers / tiles / 2}) {
    plan.split_k = static_cast<int>(std::min(slices, k_blocks / 2));
    if (plan.split_k > fewest && plan != plans.back()) plans.push_back(plan);
  }
  if (tiles % workers != 0 && 4 * tiles > workers && tiles < kMaxStreamKWaves * workers &&
      !needs_short_slices(shape)) {
    plan.split_k = 1;
    plan.stream_k = true;
    plans.push_back(plan);
  }
}

// A few clusters of four may all land in one corner of the chip, and get only its bandwidth. Those
// that save a small product its second launch are worth that.
bool is_lopsided(const Shape& shape, const Plan& plan) {
  constexpr int64_t kMostSmallBytes = 16 << 20;
  const bool is_small =
      shape.batch * (shape.m + shape.n) * shape.k_blocks() * kBlockKBytes <= kMostSmallBytes;
  const int64_t tiles = count_tiles(plan.swapped ? shape.swapped() : shape, plan);
  return (is_small ? plan.cluster_size() : plan.launched_cluster_size()) >= 4 && !plan.stream_k &&
         2 * tiles * plan.split_k * plan.cluster_size() <= shape.sm_count;
}

void add_shifted_plans(const Shape& shape, bool swapped, std::vector<Plan>& plans) {
  for (const int cols : shifted_cols(shape.math)) {
    for (const auto& [cluster_rows, cluster_cols] : kClusterShapes) {
      const Plan plan{
          {kMmaRows, cols}, false, cluster_rows, cluster_cols, swapped, 1, false, false, true};
      if (!has_idle_blocks(shape, plan)) add_splits(shape, plan, plans);
    }
    if (cols >= shape.n) break;
  }
}

// Tiles have more widths than heights, so a short m may fit them better as their columns, and so
// may any m of a result that takes only a few waves. And a tf32 b may then need no transposing.
bool gains_from_swap(const Shape& shape) {
  constexpr int64_t kMostRows = 1024;
  constexpr int64_t kMostPerSm = int64_t{2} * 128 * 192;
  if (shape.keeps_operands || shape.math == Math::Fp8) return false;
  const bool has_few_waves = traits_of(shape.math).bytes() == 2 && shape.n > kMmaRows &&
                             shape.batch * shape.m * shape.n <= kMostPerSm * shape.sm_count;
  return shape.m <= kMmaRows ||
         ((shape.m < std::min(shape.n, kMostRows) || has_few_waves) && shape.out_by_vector) ||
         (shape.math == Math::Tf32 && shape.a.k_major && !shape.b.k_major);
}

bool fits(const Shape& shape, const Plan& plan) {
  const bool splits = plan.split_k > 1 || plan.stream_k;
  return (plan.swapped ? shape.swapped() : shape).has_kernel(plan.consumer) &&
         !(plan.swapped && shape.keeps_operands) && !(splits && shape.split_k == 1) &&
         !plan.shifts && can_gather(shape, plan);
}

Plan cheapest_plan(const Shape& shape) { return fastest_of(shape, candidate_plans(shape)).plan; }

}  // namespace

std::vector<Plan> candidate_plans(const Shape& given) {
  std::vector<Plan> plans;
  for (const bool swapped : {false, true}) {
    if (swapped && !(gains_from_swap(given) && may_swap(given.math, given.split_k > 0))) break;
    const Shape shape = swapped ? given.swapped() : given;
    for (const ConsumerShape& consumer : kConsumerShapes) {
      for (const bool pingpong : {false, true}) {
        for (const auto& [cluster_rows, cluster_cols] : kClusterShapes) {
          Plan plan{consumer, pingpong, cluster_rows, cluster_cols, swapped};
          if (shape.long_epilogue && (!pingpong || plan.cluster_size() == 4)) continue;
          if (!can_gather(shape, plan) || !suits_groups(shape, plan)) continue;
          if (!shape.has_kernel(consumer) || !plan.can_multicast() || is_oversized(shape, plan))
            continue;
          add_splits(shape, plan, plans);
          plan.compact = true;
          // Compact blocks would spread over the SMs that are to stay free.
          if (plan.suits(shape.math) && shape.k <= kMaxCompactK && !shape.leaves_sms)
            add_splits(shape, plan, plans);
        }
      }
    }
  }
  if (given.a.may_shift) add_shifted_plans(given, false, plans);
  if (given.b.may_shift && may_swap(given.math, given.split_k > 0))
    add_shifted_plans(given.swapped(), true, plans);
  std::erase_if(plans, [&](const Plan& plan) { return is_lopsided(given, plan); });
  return plans;
}

Plan choose_plan(const Shape& shape) { return cached<cheapest_plan>(shape, shape); }

Plan choose_plan(const Shape& shape, const Forced& forced) {
  const Plan plan = forced.plan && fits(shape, *forced.plan) ? *forced.plan : choose_plan(shape);
  if (forced.observe != nullptr) forced.observe(shape, plan);
  return plan;
}

}  // namespace torch_ext::gemm
