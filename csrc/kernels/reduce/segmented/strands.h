// The kernels for many short strands, such as segments along a tensor's last dimension. A warp for
// each would spend its time finding its way, so a block takes several into shared memory.
#pragma once

#include "kernels/reduce/edges/edges.h"
#include "kernels/reduce/segmented/segments.h"

namespace torch_ext::reduce {

bool has_short_strands(const Segments& segments, DType values);
// Where the segments run along edges.
bool has_short_strands(const Segments& segments, const Gather& gather);

// Only for those. `gather` is empty, or else its x is `values`. The transform takes no segments
// that overlap.
void reduce_strands(const Segments& segments, const Buffer& values, const Gather& gather,
                    const Reduction& reduction, const Buffer& out, const Context& context);
void transform_strands(const Segments& segments, const TransformArgs& args, const Context& context);

}  // namespace torch_ext::reduce
