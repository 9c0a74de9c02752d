// Segments that are cut between shares. Each warp leaves the totals of its head and tail, and a
// second launch combines each chain in a fixed order. This workspace grows with the grid alone.
#pragma once

#include "kernels/reduce/segmented/rows.cuh"

namespace torch_ext::reduce {

template <class Total>
struct Carries {
  // For each warp: the chain that its head belongs to, with no rows if it has no head.
  Chain* chains = nullptr;
  // For each warp, a tile of columns.
  Total* heads = nullptr;
  Total* tails = nullptr;

  Carries() = default;
  Carries(const Partition& partition, Context& context) {
    if (partition.shares == 1) return;
    const int64_t totals = partition.warps() * partition.tile_cols;
    heads = static_cast<Total*>(context.allocate(
        round_up(2 * totals * sizeof(Total), sizeof(Chain)) + partition.warps() * sizeof(Chain)));
    tails = heads + totals;
    chains = reinterpret_cast<Chain*>(heads) + ceil_div(2 * totals * sizeof(Total), sizeof(Chain));
  }

  TX_DEVICE void record_chain(const Share& share, int64_t warp) const {
    if (chains != nullptr && lane_id() == 0)
      chains[warp] = share.is_head(0) ? share.chain(0) : Chain{};
  }

  // `col` is the lane's first column within the tile. The segment's first row in the share has
  // position `first` in the states.
  template <class Operator, class States>
  TX_DEVICE void store(const Partition& partition, const Share& share, int64_t warp, int segment,
                       int col, const States& states, int first = 0) const {
    Total* to = (share.is_head(segment) ? heads : tails) + warp * partition.tile_cols + col;
    const int64_t origin = share.rows_before(segment) - first;
#pragma unroll
    for (int i = 0; i < sizeof(states) / sizeof(states[0]); ++i)
      to[i] = Operator::widen(states[i], origin);
  }
};

template <class Total, class Sink>
struct ChainParams {
  Partition partition;
  Carries<Total> carries;
  Sink sink;
};

// A chain's columns are dealt out to the warps of its shares, so a long chain has many warps.
template <class Operator, class Sink>
__global__ void __launch_bounds__(kReduceThreads)
    chain_kernel(const __grid_constant__ ChainParams<typename Operator::Total, Sink> params) {
  const auto& [partition, carries, sink] = params;
  const int64_t warp = warp_index();
  const Place place(partition, warp);
  wait_for_previous_kernel();
  if (warp >= partition.warps()) return;
  const Chain chain = carries.chains[warp];
  if (chain.rows == 0) return;

  const int members = chain.last_share - chain.first_share;
  const auto total_at = [&](int share, int col) {
    const int64_t at = (place.first_warp + share * partition.tiles) * partition.tile_cols + col;
    return (share == chain.first_share ? carries.tails : carries.heads)[at];
  };
  if (members == 1) {
    // The usual chain, of two links: all of its loads go out together.
    constexpr int kGroups = 4;
    for (int first = lane_id(); first < place.cols; first += kGroups * kWarpSize) {
      const auto totals = make_fragment<kGroups>([&](int i) {
        const int col = min(first + i * kWarpSize, place.cols - 1);
        return Operator::combine(total_at(chain.first_share, col), total_at(chain.last_share, col));
      });
#pragma unroll
      for (int i = 0; i < kGroups; ++i) {
        if (first + i * kWarpSize < place.cols)
          sink(partition, place, chain, first + i * kWarpSize, totals[i]);
      }
    }
    return;
  }

  const int member = place.share - chain.first_share - 1;
  const int cols_log2 = min(32 - __clz(ceil_div(place.cols, members) - 1), 5);
  const int link = lane_id() >> cols_log2;
  for (int first_col = member << cols_log2; first_col < place.cols;
       first_col += members << cols_log2) {
    const int col = first_col + (lane_id() & ((1 << cols_log2) - 1));
    const int end = col < place.cols ? chain.last_share + 1 : 0;
    Fragment<typename Operator::Total, 1> total{
        combine_totals<Operator>(chain.first_share + link, end, kWarpSize >> cols_log2,
                                 [&](int share) { return total_at(share, col); })};
    combine_lanes<Operator>(total, cols_log2, 5);
    if (link == 0 && col < place.cols) sink(partition, place, chain, col, total[0]);
  }
}

// Calls sink(partition, place, chain, column of the tile, total) on the device.
template <class Operator, class Sink>
void combine_chains(const Partition& partition, const Carries<typename Operator::Total>& carries,
                    const Sink& sink, const Context& context) {
  if (partition.shares == 1) return;
  launch(chain_kernel<Operator, Sink>, partition.shape(), {partition, carries, sink}, context);
}

}  // namespace torch_ext::reduce
