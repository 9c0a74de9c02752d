// Segmented reduction of gathered rows.
#include "kernels/reduce/edges/gathered_rows.cuh"
#include "kernels/reduce/segmented/strands.h"

namespace torch_ext::reduce {

void reduce_edges(const Segments& segments, const Gather& gather, const Reduction& reduction,
                  const Buffer& out, Context& context) {
  if (has_short_strands(segments, gather))
    return reduce_strands(segments, gather.x, gather, reduction, out, context);
  visit_reduction(gather.x.dtype, reduction.op,
                  [&]<class T, class Operator>(Type<T>, Type<Operator>) {
                    reduce_gathered<T, Operator>(segments, gather,
                                                 ResultSink<Operator>{reduction, out}, context);
                  });
}

}  // namespace torch_ext::reduce
