// The segmented reduction, of any source of rows into any sink of totals.
//
// A Source has a Layout, the Args that it is made from, fold(op, piece), and check(), which ends
// its use. A Sink has store<kSize>(index, rows, total_of), for neighbouring columns of a segment.
#pragma once

#include "kernels/reduce/segmented/carries.cuh"

namespace torch_ext::reduce {

template <class Operator>
struct ResultSink {
  Reduction reduction;
  Buffer out;

  template <int kSize, class TotalOf>
  TX_DEVICE void store(int64_t index, int64_t rows, TotalOf total_of) const {
    store_results(out, index, make_fragment<kSize>([&](int i) {
                    return result_of<Operator>(reduction, total_of(i), rows);
                  }));
  }
};

template <class Sink>
struct ChainSink {
  Sink sink;

  template <class Total>
  TX_DEVICE void operator()(const Partition& partition, const Place& place, const Chain& chain,
                            int col, Total total) const {
    sink.template store<1>(segment_index(partition.segments, place, chain.segment) + col,
                           chain.rows, [&](int) { return total; });
  }
};

template <class Source, class Operator, class Sink>
struct ReduceParams {
  Partition partition;
  typename Source::Args source;
  Carries<typename Operator::Total> carries;
  Sink sink;
};

template <class Source, class Operator, class Sink>
__global__ void __launch_bounds__(kReduceThreads, Source::Layout::kBlocksPerSm)
    segment_reduce_kernel(const __grid_constant__ ReduceParams<Source, Operator, Sink> params) {
  using Layout = typename Source::Layout;
  const Partition& partition = params.partition;
  const int64_t warp = warp_index();
  const Place place(partition, warp);
  wait_for_previous_kernel();
  if (warp >= partition.warps()) return;

  const Share share(partition, place.share);
  const Operator op(params.sink.reduction);
  Source rows(partition, place, share, params.source);
  const int64_t first_result =
      segment_index(partition.segments, place, share.first_segment) + rows.col();
  // A second round costs fewer instructions than a second pass.
  const WalkOptions options{.lane_rows = 2 * Layout::kRoundRows};
  walk<Layout>(partition, share, rows.has_cols(), options, [&](const Piece& piece) {
    const auto states = rows.fold(op, piece);
    if (!piece.active || piece.row_lane != 0) return;
    if (share.is_cut(piece.segment)) {
      params.carries.template store<Operator>(partition, share, warp, piece.segment, rows.col(),
                                              states);
    } else {
      params.sink.template store<Layout::kSize>(
          first_result + rows.segment_offset(piece), piece.rows,
          [&](int i) { return Operator::widen(states[i], 0); });
    }
  });
  rows.check();
  params.carries.record_chain(share, warp);
}

template <class Source, class Operator, class Sink>
void launch_reduction(void (*kernel)(ReduceParams<Source, Operator, Sink>),
                      const Segments& segments, const typename Source::Args& source,
                      const Sink& sink, Context& context) {
  using Layout = typename Source::Layout;
  const Partition partition = make_partition<Layout>(segments, Layout::kSegmentCost, context);
  const Carries<typename Operator::Total> carries(partition, context);
  launch(kernel, partition.shape(), {partition, source, carries, sink}, context);
  combine_chains<Operator>(partition, carries, ChainSink<Sink>{sink}, context);
}

template <class Source, class Operator, class Sink>
void reduce_segments(const Segments& segments, const typename Source::Args& source,
                     const Sink& sink, Context& context) {
  launch_reduction(segment_reduce_kernel<Source, Operator, Sink>, segments, source, sink, context);
}

}  // namespace torch_ext::reduce
