// Reductions over the edges of a graph, as both the kernels and the CPU code see them. An edge
// takes a row of x, its source, times its weight, into a segment.
#pragma once

#include "kernels/reduce/indices.h"
#include "kernels/reduce/transforms.h"

namespace torch_ext::reduce {

// Edges, sources and segments are numbered in 32 bits.
inline constexpr int64_t kMaxEdges = std::numeric_limits<int32_t>::max();
// So are the bytes of a row.
inline constexpr int64_t kMaxGatheredWidth = (int64_t{1} << 32) / sizeof(double);

// What each edge takes from x, a contiguous [outer, sources, heads * head_width].
struct Gather {
  Buffer x;
  int64_t sources;
  // If absent, edge e takes row e.
  Indices index;
  // [edges, heads], in x's compute type; 1 where absent.
  const void* weights;
  int64_t heads, head_width;

  TX_HOST_DEVICE int64_t source(int64_t edge) const { return index ? index[edge] : edge; }

  template <class V>
  TX_HOST_DEVICE V weight(int64_t edge, int64_t head) const {
    return weights != nullptr ? static_cast<const V*>(weights)[edge * heads + head] : V{1};
  }
};

// Rounded on its own, so that a gradient finds the very term that won a maximum.
template <class V>
TX_HOST_DEVICE V weighted(V weight, V x) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<V, float>) return __fmul_rn(weight, x);
  if constexpr (std::is_same_v<V, double>) return __dmul_rn(weight, x);
#endif
  return Product<V>::combine(weight, x);
}

// The gradients of the edges' terms: Transform::apply of a term, summed over the edge's segments.
struct Slopes {
  TransformKind kind;
  // [outer, count, width] of Prepared; for Expand, of any floating type.
  Buffer prepared;
  int64_t count;
  // The segment of each edge, if it has one. With a cover, the row to look up there instead; if
  // absent, that is the edge's own number.
  Indices owners;
  CoverIndex cover;

  TX_HOST_DEVICE bool overlap() const { return cover.count > 0; }

  template <class Visit>
  TX_HOST_DEVICE void for_each_segment(int64_t edge, Visit visit) const {
    const int64_t owner = owners ? owners[edge] : edge;
    if (overlap()) {
      cover.for_each(owner, owner,
                     [&](int64_t segment, int64_t /*start*/, int64_t /*end*/) { visit(segment); });
    } else if (is_within(owner, count)) {
      visit(owner);
    }
  }
};

// A gradient with an entry for each edge: of the weights, [edges, heads], or else of an x that has
// a row for each edge.
struct EdgeGradient {
  Gather gather;
  Slopes slopes;
  int64_t outer, edges;
  bool of_weights;
  Buffer out;
};

// From [outer, sources, row_bytes] to [outer, rows, row_bytes].
struct TakenRows {
  const void* from;
  void* to;
  Indices index;
  int64_t outer, sources, rows, row_bytes;
};

// visit_transform, for the transforms that are gradients of a reduction.
template <class T, class Visit>
void visit_slopes(TransformKind kind, Visit visit) {
  visit_transform<T>(kind, [&]<class Transform>(Type<Transform> type) {
    if constexpr (Transform::kInputs < 2) visit(type);
  });
}

}  // namespace torch_ext::reduce
