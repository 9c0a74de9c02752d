// How a dense product is cut into work, and in which order. A worker is a cluster, and a tile here
// is the cluster's: one block tile for each of its blocks. The same code runs on the host, in
// tests.
#pragma once

#include <vector>

#include "kernels/core/divisor.h"
#include "kernels/gemm/plan.h"
#include "kernels/gemm/work_tile.h"

namespace torch_ext::gemm {

// Tiles run down a band of a few rows, then across it, and the next band comes back the other
// way: the tiles in flight then form a near square, and have the most operand bytes in common.
struct TileOrder {
  int tile_rows, tile_cols;
  Cluster cluster;
  int cols, full_bands;
  Divisor per_matrix, per_band, band_rows, last_band_rows, inner_batch;

  TX_HOST_DEVICE void set_rows(int rows) {
    full_bands = rows / band_rows;
    per_matrix = Divisor(rows * cols);
    last_band_rows = Divisor(std::max(rows % band_rows, 1));
  }

  TX_HOST_DEVICE TileOrigin origin(int tile, int rank) const {
    const int batch = tile / per_matrix;
    const int band = tile % per_matrix / per_band;
    const int in_band = tile % per_matrix % per_band;
    const Divisor height = band < full_bands ? band_rows : last_band_rows;
    const int row = band * band_rows.value() + in_band % height;
    const int col = band % 2 == 0 ? in_band / height : cols - 1 - in_band / height;
    return {batch / inner_batch, batch % inner_batch,
            (row * cluster.rows + cluster.row_of(rank)) * tile_rows,
            (col * cluster.cols + cluster.col_of(rank)) * tile_cols};
  }
};

// One launch. Its items are the whole tiles, and then the shares: the k blocks of the split tiles
// lie on a tape, `pitch` apart, which is cut into shares of `share_length`. Split-K is a pitch of
// several whole shares; under stream-K, shares run on from one tile into the next.
//
// An item's bits and place do not depend on who computes it. Workers take the items in claims: one
// of their own to begin with, and further ones from a counter.
struct Schedule {
  TileOrder order;
  int rows, cols, k_blocks;
  int items, whole_tiles;
  Divisor workers;
  // A claim's items are `workers` apart, and lie within this many.
  int claim_reach;
  int claims;
  int first_split_tile, split_tiles;
  Divisor pitch, share_length;
  bool shares_cross;
  // If more than 1, a tile's shares go to the workers of one hardware cluster, and no partial goes
  // to memory.
  int cluster_slices = 1;
  // Is 0 between launches. Not needed if each worker has just its own claim.
  unsigned* counter = nullptr;
  // Only for 16 bits.
  Limit limit;

  TX_HOST_DEVICE const Schedule& exact() const { return *this; }
  TX_HOST_DEVICE int tape_length() const { return split_tiles * pitch.value(); }

  // Of a share's partial of a tile. Each new partial raises one of the two, so the slots of a tile
  // are consecutive and in the order of k.
  TX_HOST_DEVICE int slot(int share, int split_tile) const {
    return share + (shares_cross ? split_tile : 0);
  }
  TX_HOST_DEVICE int first_slot(int split_tile) const {
    return slot(split_tile * pitch.value() / share_length, split_tile);
  }
  TX_HOST_DEVICE int end_slot(int split_tile) const {
    return slot((split_tile * pitch.value() + k_blocks - 1) / share_length, split_tile) + 1;
  }
  bool has_partials() const { return split_tiles > 0 && cluster_slices == 1; }
  int slots() const { return has_partials() ? end_slot(split_tiles - 1) : 0; }

  // A slot holds a partial for each block of the cluster.
  TX_HOST_DEVICE int partial(int slot, int rank) const {
    return slot * order.cluster.size() + rank;
  }
  TX_HOST_DEVICE int64_t partial_floats() const {
    return int64_t{order.tile_rows} * order.tile_cols;
  }

  // Cuts the items into claims of up to `length` each.
  void set_claim_length(int length) {
    const int count = workers.value();
    claim_reach = std::min(length, ceil_div(items, count)) * count;
    claims = count_claims(items);
  }
  TX_HOST_DEVICE int count_claims(int item_count) const {
    const int count = workers.value();
    return item_count / claim_reach * count + std::min(item_count % claim_reach, count);
  }
  bool needs_counter() const { return claims > workers.value(); }
};

// The tiles of one claim.
//
// Tiles have operands in common in L2 only while their workers are at the same k. So a share that
// crosses into a second tile starts there, at k = 0, and one within a tile starts on a multiple of
// its length.
class Claim {
 public:
  // For the first round, in which the claim's number is the worker's.
  TX_HOST_DEVICE static Claim own(const Schedule& s, int worker) { return {s, worker}; }

  TX_HOST_DEVICE static Claim numbered(const Schedule& s, int claim) {
    return {s, claim / s.workers * s.claim_reach + claim % s.workers};
  }

  TX_HOST_DEVICE bool is_done() const { return item_ >= end_; }

  TX_HOST_DEVICE WorkTile next(const Schedule& s, int rank) {
    WorkTile work{{}, s.rows, s.cols, WorkTile::kWhole, s.k_blocks, 0, 0};
    int tile = item_;
    if (item_ >= s.whole_tiles) {
      const int share = item_ - s.whole_tiles;
      const int length = s.share_length.value();
      const int begin = share * length;
      const int last = (begin + length < s.tape_length() ? begin + length : s.tape_length()) - 1;
      const int split_tile = (has_crossed_ != 0 ? begin : last) / s.pitch;
      const int tile_begin = split_tile * s.pitch.value();
      const int k_last = last - tile_begin < s.k_blocks ? last - tile_begin : s.k_blocks - 1;
      has_crossed_ = begin < tile_begin ? 1 : 0;
      if (s.cluster_slices == 1) work.partial = s.partial(s.slot(share, split_tile), rank);
      work.k_begin = has_crossed_ != 0 ? 0 : begin - tile_begin;
      work.k_blocks = k_last + 1 - work.k_begin;
      work.k_first = work.k_blocks == length ? k_last - k_last % s.share_length : work.k_begin;
      tile = s.first_split_tile + split_tile;
    }
    if (has_crossed_ == 0) item_ += s.workers.value();
    work.origin = s.order.origin(tile, rank);
    return work;
  }

 private:
  TX_HOST_DEVICE Claim(const Schedule& s, int first)
      : item_(first), end_(first < s.items - s.claim_reach ? first + s.claim_reach : s.items) {}

  int item_;
  int end_;
  // The current share's second tile is done, and its first is next.
  int has_crossed_ = 0;
};

// Cuts the work down to the schedule's limit. A tile that is left with nothing takes one k block
// past an edge, which reads as zeros, so that no role needs to know.
TX_HOST_DEVICE void apply_limit(WorkTile& work, const Schedule& s, int rank) {
  static_assert(Limit::kStep == block_k(Math::Bf16));
  const TileOrder& order = s.order;
  // The blocks of a cluster must agree.
  if (s.limit.leaves_out(work.origin.row - order.cluster.row_of(rank) * order.tile_rows,
                         work.origin.col - order.cluster.col_of(rank) * order.tile_cols)) {
    work.origin.col = (s.cols + Limit::kStep - 1) & -Limit::kStep;
    work.k_first = work.k_begin;
    work.k_blocks = 1;
  } else if (s.limit.side == Limit::Side::Sum) {
    const int end = s.limit.used() / Limit::kStep;
    work.k_blocks = std::min(work.k_end(), end) - work.k_begin;
    if (work.k_blocks <= 0) work.k_begin = s.k_blocks;
    if (work.k_blocks <= 0 || work.k_first >= end) work.k_first = work.k_begin;
    work.k_blocks = std::max(work.k_blocks, 1);
  }
}

// The claims up to the last band of tiles that the limit leaves in, in whole rounds.
TX_HOST_DEVICE int claims_within_limit(const Schedule& s) {
  const TileOrder& order = s.order;
  if (s.limit.is_off()) return s.workers.value();
  if (s.limit.side != Limit::Side::Rows || s.items != order.per_matrix.value() ||
      s.split_tiles > 0) {
    return s.claims;
  }
  const int rows = order.band_rows.value() * order.cluster.rows * order.tile_rows;
  const int bands = std::max(ceil_div(std::min(s.limit.used(), s.rows), rows), 1);
  const int rounds = ceil_div(bands * order.per_band.value(), s.claim_reach);
  return std::min(rounds * s.workers.value(), s.claims);
}

// The launches that run `plan` on a result of `size`, which is already swapped if the plan is.
std::vector<Schedule> make_schedules(const Plan& plan, const Coord& size, int k_blocks,
                                     int sm_count);

}  // namespace torch_ext::gemm
