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
  // Only the values of segment_reduce may have gaps, and a row stride of up to kMaxWidth.
  int64_t row_stride = width, outer_stride = rows * width;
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

// These two take from 1 to so many segments.
inline constexpr int kFewSegments = 8192;

// Writes count + 1 offsets, as if the segments lay end to end.
void offsets_from_ends(const Indices& starts, const Indices& ends, int count, int64_t* offsets,
                       const Context& context);

// Writes the four arrays of a CoverIndex, one after the other.
void index_cover(const Indices& starts, const Indices& ends, int count, int64_t* arrays,
                 const Context& context);

// Contiguous [outer, rows, width] values, with sorted ids among `count` segments.
struct SparseSegments {
  Indices ids;
  int64_t count, outer, rows, width;
};

// Of rows, and of width.
inline constexpr int64_t kMaxSparseSide = int64_t{1} << 30;

// Without an offset for each segment.
void reduce_sparse(const SparseSegments& segments, const Buffer& values, const Reduction& reduction,
                   const Buffer& out, const Context& context);

// Writes batches.size() offsets.
void flatten_batches(const BatchedIndices& batches, int64_t* offsets, const Context& context);

}  // namespace torch_ext::reduce
