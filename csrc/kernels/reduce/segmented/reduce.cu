// Segmented reduction of rows that lie in order.
#include "kernels/reduce/segmented/reduce.cuh"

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

}  // namespace

void segment_reduce(const Segments& segments, const Buffer& values, const Reduction& reduction,
                    const Buffer& out, Context& context) {
  visit_reduction(
      values.dtype, reduction.op, [&]<class T, class Operator>(Type<T>, Type<Operator>) {
        visit_layout<T>(segments.width, {values.data, out.data}, [&]<class Layout>(Layout) {
          reduce_segments<DenseRows<Layout>, Operator>(
              segments, values.data, ResultSink<Operator>{reduction, out}, context);
        });
      });
}

}  // namespace torch_ext::reduce
