#include "kernels/gemm/scheduler.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <string>

namespace torch_ext::gemm {
namespace {

// Leaves room for a worker to step past the last tile within 32 bits.
constexpr int64_t kMaxTiles = int64_t{1} << 30;

TileOrder make_order(const Plan& plan, int rows, int cols, int inner_batch, int workers) {
  const double aspect = static_cast<double>(plan.tile_cols() * plan.cluster_cols) /
                        (plan.tile_rows() * plan.cluster_rows);
  const int square = static_cast<int>(std::lround(std::sqrt(workers * aspect)));
  const int band_rows = std::clamp(square, 1, rows);
  TileOrder order{.tile_rows = plan.tile_rows(),
                  .tile_cols = plan.tile_cols(),
                  .cluster = {plan.cluster_rows, plan.cluster_cols},
                  .cols = cols,
                  .per_band = Divisor(band_rows * cols),
                  .band_rows = Divisor(band_rows),
                  .inner_batch = Divisor(inner_batch)};
  order.set_rows(rows);
  return order;
}

// A claim should outlast the drawing of the next, and the stages that a loader runs ahead: about
// 4 microseconds. Small tiles are bound by latency, and an item's start and end cost two k blocks.
int claim_length(const Schedule& schedule) {
  constexpr int64_t kClaimWork = 12 * int64_t{128} * 128;
  const int k_blocks = schedule.whole_tiles > 0 ? schedule.k_blocks : schedule.share_length.value();
  const int64_t work = (k_blocks + 2) * std::max(schedule.partial_floats(), int64_t{128} * 64);
  return static_cast<int>(ceil_div(kClaimWork, work));
}

Schedule dealt_out(Schedule schedule, int workers) {
  const int shares = ceil_div(schedule.tape_length(), schedule.share_length.value());
  schedule.items = schedule.whole_tiles + shares;
  schedule.workers =
      Divisor(schedule.cluster_slices > 1 ? schedule.items : std::min(workers, schedule.items));
  schedule.set_claim_length(claim_length(schedule));
  return schedule;
}

}  // namespace

std::vector<Schedule> make_schedules(const Plan& plan, const Coord& size, int k_blocks,
                                     int sm_count) {
  const int64_t rows = ceil_div(size.row, plan.tile_rows() * plan.cluster_rows);
  const int64_t cols = ceil_div(size.col, plan.tile_cols() * plan.cluster_cols);
  const int64_t all_tiles = size.outer * size.inner * rows * cols;
  if (all_tiles > kMaxTiles) {
    throw std::length_error("gemm: expected a result of at most 2^30 tiles, got " +
                            std::to_string(all_tiles));
  }
  const int tiles = static_cast<int>(all_tiles);
  const int workers = plan.workers(sm_count);
  Schedule schedule{.order = make_order(plan, static_cast<int>(rows), static_cast<int>(cols),
                                        static_cast<int>(size.inner), workers),
                    .rows = static_cast<int>(size.row),
                    .cols = static_cast<int>(size.col),
                    .k_blocks = k_blocks,
                    .whole_tiles = tiles};

  if (plan.stream_k && tiles % workers != 0) {
    schedule.split_tiles = tiles % workers;
    schedule.whole_tiles = schedule.first_split_tile = tiles - schedule.split_tiles;
    schedule.pitch = Divisor(k_blocks);
    schedule.share_length = Divisor(ceil_div(schedule.tape_length(), workers));
    schedule.shares_cross = k_blocks % schedule.share_length != 0;
  }
  const int slice_length = ceil_div(k_blocks, plan.split_k);
  if (slice_length == k_blocks) return {dealt_out(schedule, workers)};

  const int slices = ceil_div(k_blocks, slice_length);
  schedule.whole_tiles = 0;
  schedule.pitch = Divisor(slices * slice_length);
  schedule.share_length = Divisor(slice_length);
  if (slices == plan.cluster_slices()) schedule.cluster_slices = slices;
  const int64_t tile_bytes =
      schedule.partial(slices, 0) * schedule.partial_floats() * int64_t{sizeof(float)};
  const int64_t fitting =
      std::min(kMaxWorkspaceBytes / tile_bytes, kMaxTiles / schedule.pitch.value());
  const int tiles_per_round = static_cast<int>(std::max<int64_t>(fitting, 1));
  std::vector<Schedule> rounds;
  for (int first = 0; first < tiles; first += tiles_per_round) {
    schedule.first_split_tile = first;
    schedule.split_tiles = std::min(tiles_per_round, tiles - first);
    rounds.push_back(dealt_out(schedule, workers));
  }
  return rounds;
}

}  // namespace torch_ext::gemm
