// The second launch of split-K and stream-K: the split-K reduction, over partial tiles.
#include "kernels/gemm/hopper/params.h"
#include "kernels/reduce/slices.cuh"

namespace torch_ext::gemm::hopper {
namespace {

constexpr int kSize = kVectorSize<float>;
constexpr int kMaxLanes = 32;

struct PartialTileLocator {
  Schedule schedule;
  const float* partials;
  int rows, cols;
  // Of the part of a tile that can lie inside the result.
  Divisor vectors_per_row, vectors_per_tile;

  TX_DEVICE reduce::Slices<float> operator()(int item) const {
    const TileOrder& order = schedule.order;
    const int block_tile = item / vectors_per_tile;
    const int tile = order.cluster_of(block_tile);
    const int rank = order.rank_of(block_tile);
    if (tile >= schedule.split_tiles) return {};
    const int row = item % vectors_per_tile / vectors_per_row;
    const int col = item % vectors_per_tile % vectors_per_row * kSize;
    const TileOrigin origin = order.origin(schedule.first_split_tile + tile, rank);
    if (origin.row + row >= rows || origin.col + col >= cols) return {};
    const int slot = schedule.first_slot(tile);
    return {partials + schedule.partial_offset(slot, rank) + row * order.tile_cols + col,
            schedule.end_slot(tile) - slot,
            schedule.partial_offset(1, 0),
            1,
            min(cols - origin.col - col, kSize),
            {origin.outer, origin.inner, origin.row + row, origin.col + col}};
  }
};

}  // namespace

void finish_split_tiles(const KernelParams& params, const Context& context) {
  const Schedule& schedule = params.schedule;
  const int per_row = ceil_div(std::min(params.cols, schedule.order.tile_cols), kSize);
  const int per_tile = per_row * std::min(params.rows, schedule.order.tile_rows);
  const PartialTileLocator locator{schedule,    params.partials,  params.rows,
                                   params.cols, Divisor(per_row), Divisor(per_tile)};
  // The lanes follow from the slice count alone, which keeps a row's bits independent of M.
  const int lanes = reduce::lanes_for(schedule.end_slot(0), kMaxLanes);
  const int64_t items = int64_t{schedule.split_tiles} * schedule.order.cluster_size() * per_tile;
  reduce::sum_slices<float, float>(locator, items, lanes, params.output, context);
}

}  // namespace torch_ext::gemm::hopper
