// Segmented reduction of gathered rows.
#include "kernels/reduce/edges/gathered_rows.cuh"

namespace torch_ext::reduce {

void reduce_edges(const Segments& segments, const Gather& gather, const Reduction& reduction,
                  const Buffer& out, Context& context) {
  // TUNE
  if (const char* v = getenv("TX_G"); v && *v && gather.x.dtype == DType::Float && reduction.op == Op::Sum && gather.head_width % 4 == 0) {
    const auto go = [&]<class L, bool W>(L, std::bool_constant<W>) { reduce_segments<GatheredRows<L, W>, Sum<float>>(segments, gather, ResultSink<Sum<float>>{reduction, out}, context); };
    constexpr auto V = Columns::Vectors; constexpr std::false_type N; constexpr std::true_type Y;
    switch (atoi(v)) {
      case 1: return go(EdgeLayout<float, V, 3, 8>{}, N);
      case 2: return go(EdgeLayout<float, V, 4, 8>{}, N);
      case 3: return go(EdgeLayout<float, V, 4, 4>{}, Y);
      case 4: return go(EdgeLayout<float, V, 4, 6>{}, Y);
      case 5: return go(EdgeLayout<float, V, 2, 16>{}, Y);
      case 6: return go(EdgeLayout<float, V, 5, 4>{}, N);
    }
  }
  // END TUNE
  visit_reduction(
      gather.x.dtype, reduction.op, [&]<class T, class Operator>(Type<T>, Type<Operator>) {
        reduce_gathered<T, Operator>(segments, gather, ResultSink<Operator>{reduction, out},
                                     context);
      });
}

}  // namespace torch_ext::reduce
