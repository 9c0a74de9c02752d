// The second launch of split-K and stream-K: the split-K reduction, over partial tiles.
#include "kernels/gemm/linear/launch.h"
#include "kernels/reduce/slices.cuh"

namespace torch_ext::gemm::hopper {

struct PartialTileLocator {
  static constexpr int kSize = kVectorSize<float>;
  static constexpr bool kHasWholeVectors = true;
  Schedule schedule;
  const float* partials;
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
    const TileOrigin origin = order.origin(schedule.first_split_tile + tile, rank);
    if (origin.row + row >= schedule.rows || origin.col + col >= schedule.cols) return {};
    const int slot = schedule.first_slot(tile);
    return {partials + schedule.partial(slot, rank) * schedule.partial_floats() +
                row * partial_pitch(order.tile_cols, schedule.cols) + col,
            schedule.end_slot(tile) - slot,
            schedule.partial(1, 0) * schedule.partial_floats(),
            1,
            min(schedule.cols - origin.col - col, kSize),
            {origin.outer, origin.inner, origin.row + row, origin.col + col}};
  }
};

void finish_split_tiles(const DenseParams& params, const Context& context) {
  constexpr int kMaxLanes = 32;
  const Schedule& schedule = params.scheduler;
  const TileOrder& order = schedule.order;
  const int per_row = ceil_div(std::min(schedule.cols, order.tile_cols), PartialTileLocator::kSize);
  const int per_tile = per_row * std::min(schedule.rows, order.tile_rows);
  const PartialTileLocator locator{schedule, params.result.partials, Divisor(per_row),
                                   Divisor(per_tile)};
  // The lanes follow from the slice count alone, which keeps a row's bits independent of M.
  const int lanes = reduce::lanes_for(schedule.end_slot(0), kMaxLanes);
  const int64_t items = int64_t{schedule.split_tiles} * order.cluster.size() * per_tile;
  reduce::sum_slices<float, float>(locator, items, lanes, params.result.output, context);
}

}  // namespace torch_ext::gemm::hopper
