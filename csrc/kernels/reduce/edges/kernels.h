// The edge kernels' interface. Segments run along the edges, which are their `rows`.
#pragma once

#include "kernels/reduce/edges/edges.h"
#include "kernels/reduce/edges/grouping.h"
#include "kernels/reduce/segmented/segments.h"

namespace torch_ext::reduce {

// out is [outer, count, width]. A source out of range fails a device assertion.
void reduce_edges(const Segments& segments, const Gather& gather, const Reduction& reduction,
                  const Buffer& out, Context& context);

// Fills slopes.prepared, from the gradient of the reduction's result.
void prepare_slopes(const Segments& segments, const Gather& gather, const Reduction& reduction,
                    const Buffer& grad, const Slopes& slopes, Context& context);

// The gradient of x, where the edges are sorted by source and each row of x is a segment.
void source_gradient(const Segments& segments, const Gather& gather, const Slopes& slopes,
                     const Buffer& out, Context& context);

void edge_gradient(const EdgeGradient& gradient, Context& context);

// Sorts the edges into `kept`, unless it already holds just these.
void regroup(const Unsorted& unsorted, const GroupingArrays& kept, Context& context);

void take_rows(const TakenRows& taken, const Context& context);

}  // namespace torch_ext::reduce
