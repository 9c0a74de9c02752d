// The reduction operators that have kernels. The public segment operators reduce every way of
// giving segments to offsets, and call these.
#pragma once

#include "ops/common/arguments.h"
#include "ops/reduce/checks.h"

namespace torch_ext::ops {

struct WholeReduce {
  static constexpr const char* kName = "reduce";
  Tensor x;
  std::string_view op;
  OptionalScalar initial;
  OptionalDtype out_dtype;

  static auto fields(auto& x) { return std::tie(x.x, x.op, x.initial, x.out_dtype); }
};

struct SegmentOffsets {
  static constexpr const char* kName = "_segment_offsets";
  Tensor indices;
  bool are_lengths;
  c10::SymInt count, rows;
  bool validate;
  std::string_view caller;

  static auto fields(auto& x) {
    return std::tie(x.indices, x.are_lengths, x.count, x.rows, x.validate, x.caller);
  }
};

// The reduction by sorted ids, where most segments have no rows.
struct SparseReduce {
  static constexpr const char* kName = "_sparse_reduce";
  Tensor x;
  std::string_view op;
  Tensor ids;
  c10::SymInt count;
  int64_t dim;
  OptionalScalar initial, empty_value;
  OptionalDtype out_dtype;
  bool validate;

  static auto fields(auto& x) {
    return std::tie(x.x, x.op, x.ids, x.count, x.dim, x.initial, x.empty_value, x.out_dtype,
                    x.validate);
  }
};

struct SegmentReduce {
  static constexpr const char* kName = "_segment_reduce";
  Tensor x;
  std::string_view op;
  Tensor offsets;
  OptionalTensor ends;
  int64_t dim;
  OptionalScalar initial, empty_value;
  OptionalDtype out_dtype;
  bool validate;

  static auto fields(auto& x) {
    return std::tie(x.x, x.op, x.offsets, x.ends, x.dim, x.initial, x.empty_value, x.out_dtype,
                    x.validate);
  }
};

// The adjoint of a segment sum, or of a mean. On CUDA, `ends` must have passed a reduction's check.
struct SegmentExpand {
  static constexpr const char* kName = "_segment_expand";
  Tensor y, offsets;
  OptionalTensor ends;
  c10::SymInt size;
  int64_t dim;
  bool mean;
  OptionalDtype out_dtype;

  static auto fields(auto& x) {
    return std::tie(x.y, x.offsets, x.ends, x.size, x.dim, x.mean, x.out_dtype);
  }
};

struct SegmentSoftmax {
  static constexpr const char* kName = "_segment_softmax";
  Tensor x, offsets;
  int64_t dim;

  static auto fields(auto& x) { return std::tie(x.x, x.offsets, x.dim); }
};

// The fused gradient of min, max, prod or logsumexp of x, or of "softmax", whose result is x.
struct SegmentGradient {
  static constexpr const char* kName = "_segment_gradient";
  Tensor grad, x;
  std::string_view op;
  Tensor offsets;
  OptionalTensor ends;
  int64_t dim;
  OptionalScalar initial;

  static auto fields(auto& x) {
    return std::tie(x.grad, x.x, x.op, x.offsets, x.ends, x.dim, x.initial);
  }
};

// For index and index_put.
inline c10::List<OptionalTensor> at_dim(const Tensor& index, int64_t dim) {
  c10::List<OptionalTensor> indices;
  indices.resize(dim);
  indices.push_back(index);
  return indices;
}

// An edge takes a row of x, its source, times its weight, into a segment.
struct Edges {
  // If undefined, edge e takes row e.
  TensorOrNone index;
  TensorOrNone weights;
  // Segments that run along the edges, or else each edge's own segment, in any order.
  TensorOrNone offsets, ends, targets;
  int64_t dim;

  c10::SymInt size(const c10::SymInt& sources) const {
    return index.defined() ? index.sym_size(0) : sources;
  }
};

// The reduction of gathered or weighted rows, which ops/edges implements.
struct EdgeReduce {
  static constexpr const char* kName = "_edge_reduce";
  Tensor x;
  Edges edges;
  c10::SymInt count;
  std::string_view op;
  OptionalScalar initial, empty_value;
  OptionalDtype out_dtype;
  bool validate;

  static auto fields(auto& x) {
    auto& [index, weights, offsets, ends, targets, dim] = x.edges;
    return std::tie(x.x, index, weights, offsets, ends, targets, x.count, x.op, dim, x.initial,
                    x.empty_value, x.out_dtype, x.validate);
  }

  const char* caller() const { return edges.targets.defined() ? "scatter" : "segment_reduce"; }
  // Checks the arguments, and allocates the result.
  Tensor empty_result() const;
  // In differentiable operators, which write the gathered rows.
  Tensor unfused() const;
};

}  // namespace torch_ext::ops
