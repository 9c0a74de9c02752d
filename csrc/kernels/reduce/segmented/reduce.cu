// Segmented reduction.
#include "kernels/reduce/segmented/carries.cuh"

namespace torch_ext::reduce {
namespace {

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

  TX_DEVICE void operator()(const Partition& partition, const Place& place, const Chain& chain,
                            int col, typename Operator::Total total) const {
    store<1>(segment_index(partition.segments, place, chain.segment) + col, chain.rows,
             [&](int) { return total; });
  }
};

template <class Operator>
struct ReduceParams {
  Partition partition;
  const void* values;
  Carries<typename Operator::Total> carries;
  ResultSink<Operator> sink;
};

template <class Layout, class Operator>
__global__ void __launch_bounds__(kReduceThreads, Layout::kBlocksPerSm)
    segment_reduce_kernel(const __grid_constant__ ReduceParams<Operator> params) {
  const Partition& partition = params.partition;
  const int64_t warp = warp_index();
  const Place place(partition, warp);
  wait_for_previous_kernel();
  if (warp >= partition.warps()) return;

  const Share share(partition, place.share);
  const Operator op(params.sink.reduction);
  const Rows<Layout, 1> rows(partition, place, params.values);
  const int64_t first_result =
      segment_index(partition.segments, place, share.first_segment) + rows.col();
  // A second round costs fewer instructions than a second pass.
  const WalkOptions options{.lane_rows = 2 * Layout::kRoundRows};
  walk<Layout>(partition, share, rows.has_cols(), options, [&](const Piece& piece) {
    const auto states = rows.fold(op, piece, [](auto x, auto) { return x; });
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
  params.carries.record_chain(share, warp);
}

template <class Layout, class Operator>
void run(const Segments& segments, const void* values, const ResultSink<Operator>& sink,
         Context& context) {
  const Partition partition = make_partition<Layout>(segments, Layout::kSegmentCost, context);
  const Carries<typename Operator::Total> carries(partition, context);
  launch(segment_reduce_kernel<Layout, Operator>, partition.shape(),
         {partition, values, carries, sink}, context);
  combine_chains<Operator>(partition, carries, sink, context);
}

}  // namespace

void segment_reduce(const Segments& segments, const Buffer& values, const Reduction& reduction,
                    const Buffer& out, Context& context) {
  visit_reduction(
      values.dtype, reduction.op, [&]<class T, class Operator>(Type<T>, Type<Operator>) {
        visit_layout<T>(segments.width, {values.data, out.data}, [&](auto layout) {
          run<decltype(layout), Operator>(segments, values.data, {reduction, out}, context);
        });
      });
}

}  // namespace torch_ext::reduce
