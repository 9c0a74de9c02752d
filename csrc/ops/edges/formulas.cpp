// The edge operators in differentiable ones, for second derivatives, tangents and torch.func.
#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/where.h>

#include "ops/edges/operators.h"

namespace torch_ext::ops {
namespace {

// Rows are added up in a fixed order by indexing and index_put on CUDA, where they sort, and by
// index_select and index_add on the CPU. The other pair uses atomics.
Tensor rows_at(const Tensor& x, const Tensor& index, int64_t dim) {
  return x.is_cpu() ? x.index_select(dim, index) : x.index(at_dim(index, dim));
}

Tensor add_rows_at(const Tensor& sums, const Tensor& index, int64_t dim, const Tensor& rows) {
  return sums.is_cpu() ? sums.index_add(dim, index, rows)
                       : sums.index_put(at_dim(index, dim), rows, /*accumulate=*/true);
}

Tensor zero_rows(const Tensor& like, int64_t dim, const c10::SymInt& rows) {
  c10::SymDimVector shape(like.sym_sizes());
  shape[dim] = rows;
  return like.new_zeros_symint(shape);
}

// The edges in the order of their segments.
class SortedEdges {
 public:
  // `like` has the rank of x.
  SortedEdges(const Edges& edges, const Tensor& like, c10::SymInt sources, const c10::SymInt& count,
              const char* caller)
      : offsets(edges.offsets),
        ends(as_optional(edges.ends)),
        dim(c10::maybe_wrap_dim(edges.dim, like.dim())),
        size(edges.size(sources)),
        rank_(like.dim()),
        sources_(std::move(sources)),
        index_(edges.index),
        weights_(edges.weights) {
    if (edges.targets.defined()) {
      const auto [ids, sorted] = edges.targets.sort(/*stable=*/true, 0, false);
      order = sorted;
      offsets = call(SegmentOffsets{ids, false, count, size, false, caller});
      index_ = index_.defined() ? index_.index({order}) : order;
      if (weights_.defined()) weights_ = weights_.index({order});
    }
    const Tensor ones = offsets.new_ones_symint({count}, at::kFloat);
    is_read_ = call(SegmentExpand{ones, offsets, ends, size, 0}).ne(0);
    // An edge in no segment takes an added row of zeros, and a bad index stays out of range.
    if (index_.defined()) {
      const Tensor is_row = index_.ge(0).logical_and(index_.lt(sources_));
      index_ = at::where(is_read_, at::where(is_row, index_, sources_ + 1), sources_);
    }
  }

  Tensor rows(const Tensor& x) const {
    if (!index_.defined()) return where_read(x);
    return rows_at(at::cat({x, zero_rows(x, dim, 1)}, dim), index_, dim);
  }

  Tensor weighted(const Tensor& rows) const {
    if (!weights_.defined()) return rows;
    return rows * where_read(along(weights_, dim, rank_)).to(rows.scalar_type());
  }

  // The adjoint of `rows`.
  Tensor sum_by_source(const Tensor& rows) const {
    if (!index_.defined()) return rows;
    return add_rows_at(zero_rows(rows, dim, sources_ + 1), index_, dim, rows).slice(dim, 0, -1);
  }

  Tensor sum_by_weight(const Tensor& rows) const {
    const Tensor shaped = along(weights_, dim, rank_);
    const Tensor sums =
        rows.sum_to_size_symint(shaped.sym_sizes()).reshape_symint(weights_.sym_sizes());
    return order.defined() ? sums.index({order.argsort()}) : sums;
  }

  Tensor offsets;
  OptionalTensor ends;
  // The edge at each place, if they came unsorted.
  Tensor order;
  int64_t dim;
  c10::SymInt size;

 private:
  Tensor where_read(const Tensor& rows) const {
    return at::where(along(is_read_, dim, rank_), rows, 0);
  }

  int64_t rank_;
  c10::SymInt sources_;
  Tensor index_, weights_, is_read_;
};

}  // namespace

Tensor edge_numbers(const Tensor& positions, const Tensor& offsets, const Tensor& order,
                    int64_t dim) {
  const int64_t rank = positions.dim();
  const Tensor starts = along(offsets.slice(0, 0, -1), dim, rank);
  const Tensor has_edges = along(offsets.slice(0, 1), dim, rank).gt(starts);
  const Tensor padded = at::cat({order.new_zeros({1}), order});
  const Tensor found = padded.index({at::where(has_edges, positions + (starts + 1), 0)});
  return at::where(has_edges, found, positions).to(positions.scalar_type());
}

Tensor EdgeReduce::unfused() const {
  const Tensor like = empty_result();
  const int64_t dim = c10::maybe_wrap_dim(edges.dim, x.dim());
  if (validate) validate_edges(caller(), edges, x.size(dim), like.size(dim));
  const SortedEdges sorted(edges, x, x.sym_size(dim), count, caller());
  const bool is_position = is_arg(op);
  const at::ScalarType result_type = is_position ? x.scalar_type() : like.scalar_type();
  const Tensor wide = x.to(c10::promoteTypes(at::toOpMathType(x.scalar_type()), result_type));
  Tensor result = call(SegmentReduce{sorted.weighted(sorted.rows(wide)), op, sorted.offsets,
                                     sorted.ends, dim, initial, empty_value, like.scalar_type()});
  if (!is_position || !sorted.order.defined()) return result;
  return edge_numbers(result, sorted.offsets, sorted.order, dim);
}

Tensor EdgeGradient::unfused() const {
  const Tensor like = empty_result();
  const SortedEdges sorted(edges, grad, sources, grad.sym_size(edges.dim), "_edge_gradient");
  const at::ScalarType wide = c10::promoteTypes(at::toOpMathType(dtype), grad.scalar_type());
  const Tensor rows = x.defined() ? sorted.rows(x.to(wide)) : Tensor();
  const Tensor slopes = is_linear(op)
                            ? call(SegmentExpand{grad, sorted.offsets, sorted.ends, sorted.size,
                                                 sorted.dim, op == "mean", wide})
                            : call(SegmentGradient{grad, sorted.weighted(rows), op, sorted.offsets,
                                                   sorted.ends, sorted.dim, initial});
  const Tensor result = of_weights ? sorted.sum_by_weight(slopes * rows)
                                   : sorted.sum_by_source(sorted.weighted(slopes));
  return result.to(like.scalar_type());
}

Tensor TakeRows::unfused() const {
  empty_result();
  // Indexing would count a negative entry from the end.
  return rows_at(x, at::where(index.lt(0), x.sym_size(dim), index),
                 c10::maybe_wrap_dim(dim, x.dim()));
}

}  // namespace torch_ext::ops
