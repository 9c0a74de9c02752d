// The second launch of split-K and stream-K: the split-K reduction, over partial tiles.
#include "kernels/gemm/linear/launch.h"
#include "kernels/reduce/slices.cuh"

namespace torch_ext::gemm::hopper {

struct PartialTileLocator {
  static constexpr int kSize = kVectorSize<float>;
  static constexpr bool kHasWholeVectors = true;
  static constexpr bool kIsFlat = false;
  Schedule schedule;
  const float* partials;
  // Rows and columns are then exchanged in all that follows, and in the positions.
  bool by_columns;
  int rows, cols, pitch;
  // Of the part of a tile that can lie inside the result.
  Divisor vectors_per_row, vectors_per_tile;

  TX_DEVICE reduce::Slices<float> operator()(int item) const {
    const TileOrder& order = schedule.order;
    const int block_tile = item / vectors_per_tile;
    const int tile = order.cluster.index_of(block_tile);
    const int rank = order.cluster.rank_of(block_tile);
    if (tile >= schedule.split_tiles) return {};
    const int row = item % vectors_per_tile / vectors_per_row;
    const int col = item % vectors_per_tile % vectors_per_row * kSize;
    TileOrigin origin = order.origin(schedule.first_split_tile + tile, rank);
    // The product has waited for whatever wrote the count, before it let this kernel start.
    if (schedule.limit && schedule.limit.leaves_out(origin.row, origin.col)) return {};
    if (by_columns) origin = {origin.outer, origin.inner, origin.col, origin.row};
    if (origin.row + row >= rows || origin.col + col >= cols) return {};
    const int slot = schedule.first_slot(tile);
    return {partials + schedule.partial(slot, rank) * schedule.partial_floats() + row * pitch + col,
            schedule.end_slot(tile) - slot,
            schedule.partial(1, 0) * schedule.partial_floats(),
            1,
            min(cols - origin.col - col, kSize),
            {origin.outer, origin.inner, origin.row + row, origin.col + col}};
  }
};

void finish_split_tiles(const DenseParams& params, const Context& context) {
  constexpr int kMaxLanes = 32;
  const Schedule& schedule = params.scheduler;
  const TileOrder& order = schedule.order;
  const bool by_columns = params.result.partials_by_columns;
  const auto oriented = [&](int rows, int cols) {
    return by_columns ? std::pair(cols, rows) : std::pair(rows, cols);
  };
  const auto [rows, cols] = oriented(schedule.rows, schedule.cols);
  const auto [tile_rows, tile_cols] = oriented(order.tile_rows, order.tile_cols);
  const int per_row = ceil_div(std::min(cols, tile_cols), PartialTileLocator::kSize);
  const int per_tile = per_row * std::min(rows, tile_rows);
  const PartialTileLocator locator{
      schedule, params.result.partials,         by_columns,       rows,
      cols,     partial_pitch(tile_cols, cols), Divisor(per_row), Divisor(per_tile)};
  // The lanes follow from the slice count alone, which keeps a row's bits independent of M.
  const int lanes = reduce::lanes_for(schedule.end_slot(0), kMaxLanes);
  const int64_t items = int64_t{schedule.split_tiles} * order.cluster.size() * per_tile;
  const Output& output = params.result.output;
  reduce::sum_slices<float, float>(locator, items, lanes, by_columns ? output.transposed() : output,
                                   context);
}

}  // namespace torch_ext::gemm::hopper
