// Which worker computes which k blocks of which tile. A worker is a cluster, and a tile here is
// the cluster's: one block tile for each of its blocks. The same code runs on the host, in tests.
#pragma once

#include <vector>

#include "kernels/core/divisor.h"
#include "kernels/gemm/plan.h"

namespace torch_ext::gemm {

struct TileOrigin {
  int outer, inner, row, col;
};

// Tiles run down a band of a few rows, then across it, and the next band comes back the other
// way: the tiles in flight then form a near square, and share the most operand bytes in L2.
struct TileOrder {
  int tile_rows, tile_cols;
  int cluster_rows, cluster_cols;
  int cols, full_bands;
  Divisor per_matrix, per_band, band_rows, last_band_rows, inner_batch;

  TX_HOST_DEVICE int cluster_size() const { return cluster_rows * cluster_cols; }

  // Clusters and their sides hold 1, 2 or 4 blocks, and half of such a number is its logarithm.
  TX_HOST_DEVICE int cluster_of(int block) const { return block >> cluster_size() / 2; }
  TX_HOST_DEVICE int rank_of(int block) const { return block & (cluster_size() - 1); }
  TX_HOST_DEVICE int row_of(int rank) const { return rank & (cluster_rows - 1); }
  TX_HOST_DEVICE int col_of(int rank) const { return rank >> cluster_rows / 2; }

  TX_HOST_DEVICE TileOrigin origin(int tile, int rank) const {
    const int batch = tile / per_matrix;
    const int band = tile % per_matrix / per_band;
    const int in_band = tile % per_matrix % per_band;
    const Divisor height = band < full_bands ? band_rows : last_band_rows;
    const int row = band * band_rows.value() + in_band % height;
    const int col = band % 2 == 0 ? in_band / height : cols - 1 - in_band / height;
    return {batch / inner_batch, batch % inner_batch,
            (row * cluster_rows + row_of(rank)) * tile_rows,
            (col * cluster_cols + col_of(rank)) * tile_cols};
  }
};

// One launch. Tiles below `whole_tiles` each go to one worker. The k blocks of the split tiles
// lie on a line, `pitch` apart, which is cut into shares of `share_length`. Split-K is a pitch of
// several whole shares; under stream-K, shares run on from one tile into the next.
struct Schedule {
  TileOrder order;
  int workers;
  int k_blocks;
  int whole_tiles;
  int first_split_tile;
  int split_tiles;
  Divisor pitch;
  Divisor share_length;

  TX_HOST_DEVICE int line_length() const { return split_tiles * pitch.value(); }

  // A piece's partial goes to slot (share + split tile): each new piece raises one of the two,
  // so the slots of a tile are consecutive and in the order of k.
  TX_HOST_DEVICE int first_slot(int split_tile) const {
    return split_tile * pitch.value() / share_length + split_tile;
  }
  TX_HOST_DEVICE int end_slot(int split_tile) const {
    return (split_tile * pitch.value() + k_blocks - 1) / share_length + split_tile + 1;
  }
  int slots() const { return split_tiles > 0 ? end_slot(split_tiles - 1) : 0; }

  // Floats in one block's partial tile; a slot holds one for each block of the cluster.
  TX_HOST_DEVICE int partial_size() const { return order.tile_rows * order.tile_cols; }
  TX_HOST_DEVICE int64_t partial_offset(int slot, int rank) const {
    return (int64_t{slot} * order.cluster_size() + rank) * partial_size();
  }
};

// The k blocks are taken from `k_first` to the end, and then from the beginning.
struct Work {
  static constexpr int kWholeTile = -1;
  int tile, k_begin, k_first, k_end, slot;
};

// Tiles share operands in L2 only while their workers are at the same k. So a share that crosses
// into a second tile starts there, at k = 0, and one within a tile starts on a multiple of its
// length.
class WorkQueue {
 public:
  TX_HOST_DEVICE WorkQueue(const Schedule& schedule, int worker)
      : schedule_(schedule), tile_(worker), end_((worker + 1) * schedule.share_length.value()) {}

  TX_HOST_DEVICE bool next(Work& work) {
    const Schedule& s = schedule_;
    if (tile_ < s.whole_tiles) {
      work = {tile_, 0, 0, s.k_blocks, Work::kWholeTile};
      tile_ += s.workers;
      return true;
    }
    const int length = s.share_length.value();
    if (end_ - length >= s.line_length()) return false;
    const int last = (end_ < s.line_length() ? end_ : s.line_length()) - 1;
    const int share = last / s.share_length;
    const int tile = last / s.pitch;
    const int tile_begin = tile * s.pitch.value();
    const bool crosses = share * length < tile_begin;
    const int k_begin = crosses ? 0 : share * length - tile_begin;
    const int k_last = last - tile_begin < s.k_blocks ? last - tile_begin : s.k_blocks - 1;
    const int k_first = k_last + 1 - k_begin == length ? k_last - k_last % s.share_length : k_begin;
    work = {s.first_split_tile + tile, k_begin, k_first, k_last + 1, share + tile};
    end_ = crosses ? tile_begin : (share + s.workers + 1) * length;
    return true;
  }

 private:
  const Schedule& schedule_;
  int tile_;
  // Of what is left of the current share, on the line.
  int end_;
};

// The launches that run `plan` on a result of `size`, which is already swapped if the plan is.
std::vector<Schedule> make_schedules(const Plan& plan, const Coord& size, int k_blocks,
                                     int sm_count);

}  // namespace torch_ext::gemm
