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
  return {.tile_rows = plan.tile_rows(),
          .tile_cols = plan.tile_cols(),
          .cluster_rows = plan.cluster_rows,
          .cluster_cols = plan.cluster_cols,
          .cols = cols,
          .full_bands = rows / band_rows,
          .per_matrix = Divisor(rows * cols),
          .per_band = Divisor(band_rows * cols),
          .band_rows = Divisor(band_rows),
          .last_band_rows = Divisor(std::max(rows % band_rows, 1)),
          .inner_batch = Divisor(inner_batch)};
}

Schedule without_idle_workers(Schedule schedule) {
  const int shares = ceil_div(schedule.line_length(), schedule.share_length.value());
  schedule.workers = std::min(schedule.workers, std::max(schedule.whole_tiles, shares));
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
                    .workers = workers,
                    .k_blocks = k_blocks,
                    .whole_tiles = tiles,
                    .first_split_tile = 0,
                    .split_tiles = 0,
                    .pitch = Divisor(),
                    .share_length = Divisor()};

  if (plan.stream_k && tiles % workers != 0) {
    schedule.split_tiles = tiles % workers;
    schedule.whole_tiles = schedule.first_split_tile = tiles - schedule.split_tiles;
    schedule.pitch = Divisor(k_blocks);
    schedule.share_length = Divisor(ceil_div(schedule.line_length(), workers));
  }
  const int slice_length = ceil_div(k_blocks, plan.split_k);
  if (slice_length == k_blocks) return {without_idle_workers(schedule)};

  const int slices = ceil_div(k_blocks, slice_length);
  schedule.whole_tiles = 0;
  schedule.pitch = Divisor(slices * slice_length);
  schedule.share_length = Divisor(slice_length);
  const int64_t tile_bytes = schedule.partial_offset(slices + 1, 0) * int64_t{sizeof(float)};
  const int64_t fitting =
      std::min(kMaxWorkspaceBytes / tile_bytes, kMaxTiles / schedule.pitch.value());
  const int tiles_per_round = static_cast<int>(std::max<int64_t>(fitting, 1));
  std::vector<Schedule> rounds;
  for (int first = 0; first < tiles; first += tiles_per_round) {
    schedule.first_split_tile = first;
    schedule.split_tiles = std::min(tiles_per_round, tiles - first);
    rounds.push_back(without_idle_workers(schedule));
  }
  return rounds;
}

}  // namespace torch_ext::gemm
