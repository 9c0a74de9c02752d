// Segmented reduction of rows that lie in order.
#include "kernels/reduce/segmented/reduce.cuh"
#include "kernels/reduce/segmented/scan.cuh"
#include "kernels/reduce/segmented/strands.h"

namespace torch_ext::reduce {
namespace {

template <class RowLayout>
struct DenseRows : Rows<RowLayout, 1> {
  using Layout = RowLayout;
  using Args = const void*;

  TX_DEVICE DenseRows(const Partition& partition, const Place& place, const Share& /*share*/,
                      Args values)
      : Rows<Layout, 1>(partition, place, values) {}

  template <class Operator>
  TX_DEVICE auto fold(const Operator& op, const Piece& piece) const {
    return Rows<Layout, 1>::fold(op, piece, [](auto x, auto) { return x; });
  }

  TX_DEVICE void check() const {}
};

template <class Layout, class Operator>
__global__ void __launch_bounds__(kReduceThreads, Layout::kBlocksPerSm) segment_scan_kernel(
    const __grid_constant__ ReduceParams<DenseRows<Layout>, Operator, ResultSink<Operator>>
        params) {
  using Rows = Scan<Layout, Operator, 1>;
  __shared__ typename Rows::Memory memory[kReduceThreads / kWarpSize];
  const auto& [partition, values, carries, sink] = params;
  const int64_t warp = warp_index();
  const Place place(partition, warp);
  wait_for_previous_kernel();
  if (warp >= partition.warps()) return;

  const Share share(partition, place.share);
  carries.record_chain(share, warp);
  const int64_t first_result = segment_index(partition.segments, place, share.first_segment);
  Rows rows(partition, place, share, memory[warp % std::size(memory)], values);
  rows.run(
      Operator(sink.reduction), [](auto x, auto) { return x; },
      [&](const auto& window) {
        window.for_each_ended(place.cols, [&](uint32_t segment, int col, Bounds bounds) {
          const Fragment<typename Operator::Local, 1> state{rows.state_of(bounds, col)};
          if (share.is_cut(segment)) {
            carries.template store<Operator>(partition, share, warp, segment, col, state,
                                             bounds.begin);
          } else {
            sink.template store<1>(
                first_result + uint64_t{segment} * Layout::width(partition) + col,
                bounds.end - bounds.begin,
                [&](int) { return Operator::widen(state[0], -bounds.begin); });
          }
        });
      });
}

// Returns false if there is no kernel for this width: only the commonest operators have one for
// more than single values.
template <class T, class Operator, int kLanesLog2 = 0>
bool scan_segments(const Segments& segments, const void* values, const ResultSink<Operator>& sink,
                   Context& context) {
  if (Tiling(segments.width).col_lanes_log2 == kLanesLog2) {
    launch_reduction(segment_scan_kernel<WindowLayout<T, kLanesLog2>, Operator>, segments, values,
                     sink, context);
    return true;
  }
  if constexpr (kLanesLog2 < 5 && (std::is_same_v<Operator, Sum<float>> ||
                                   std::is_same_v<Operator, Extreme<float>>)) {
    return scan_segments<T, Operator, kLanesLog2 + 1>(segments, values, sink, context);
  }
  return false;
}

}  // namespace

void segment_reduce(const Segments& segments, const Buffer& values, const Reduction& reduction,
                    const Buffer& out, Context& context) {
  if (has_short_strands(segments, values.dtype)) {
    return reduce_strands(segments, values, {}, reduction, out, context);
  }
  // The scan of single values knows their stride at compile time.
  const bool may_scan = !segments.starts && (segments.width > 1 || segments.row_stride == 1);
  visit_reduction(
      values.dtype, reduction.op, [&]<class T, class Operator>(Type<T>, Type<Operator>) {
        const ResultSink<Operator> sink{reduction, out};
        using Elements = LaneLayout<T, Columns::Elements>;
        const bool by_vector = has_vectors<T>(segments.width, {values.data, out.data});
        if constexpr (kScans<T>) {
          if (may_scan && !by_vector && scan_segments<T>(segments, values.data, sink, context))
            return;
        }
        if (by_vector) {
          return reduce_segments<DenseRows<LaneLayout<T, Columns::Vectors>>, Operator>(
              segments, values.data, sink, context);
        }
        reduce_segments<DenseRows<Elements>, Operator>(segments, values.data, sink, context);
      });
}

}  // namespace torch_ext::reduce
