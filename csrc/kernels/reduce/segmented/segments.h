// The segmented kernels' interface. Values are a contiguous [outer, rows, width], and segments run
// along the rows. Malformed segments fail a device assertion before any row is touched.
#pragma once

#include "kernels/core/context.h"
#include "kernels/reduce/indices.h"
#include "kernels/reduce/transforms.h"

namespace torch_ext::reduce {

// The kernels step from row to row with a 32-bit multiply.
inline constexpr int64_t kMaxWidth = std::numeric_limits<uint32_t>::max();

struct Segments {
  // count + 1 entries.
  Indices offsets;
  // If present, segment s begins at row starts[s], and the offsets give only its length.
  Indices starts;
  int64_t count;
  int64_t outer, rows, width;
};

// out is [outer, count, width].
void segment_reduce(const Segments& segments, const Buffer& values, const Reduction& reduction,
                    const Buffer& out, Context& context);

struct TransformArgs {
  TransformKind kind;
  Reduction reduction;
  // Like `out`, where the transform reads them.
  const void* x;
  const void* w;
  // [outer, count, width], of any floating type; 1 where absent.
  Buffer y;
  // [outer, rows, width]. A row gets the sum over its segments: 0 if it is in none.
  Buffer out;
  // Needed when the segments have `starts`.
  CoverIndex cover;
};

void segment_transform(const Segments& segments, const TransformArgs& args, Context& context);

// Writes count + 1 offsets for sorted ids.
void offsets_from_ids(const Indices& ids, int64_t rows, int64_t count, int64_t* offsets,
                      const Context& context);

}  // namespace torch_ext::reduce
