// The operators over the edges of a graph. An edge takes a row of x, its source, times its weight,
// into a segment.
#pragma once

#include <ATen/OpMathType.h>

#include "ops/common/packed.h"
#include "ops/reduce/operators.h"

namespace torch_ext::ops {

// Those that are not given are undefined.
struct Edges {
  // If undefined, edge e takes row e.
  Tensor index;
  Tensor weights;
  // Segments that run along the edges, or else each edge's own segment, in any order.
  Tensor offsets, ends, targets;
  int64_t dim;

  static Edges of(const OptionalTensor& index, const OptionalTensor& weights,
                  const OptionalTensor& offsets, const OptionalTensor& ends,
                  const OptionalTensor& targets, int64_t dim) {
    return {index.value_or(Tensor()), weights.value_or(Tensor()), offsets.value_or(Tensor()),
            ends.value_or(Tensor()),  targets.value_or(Tensor()), dim};
  }

  c10::SymInt size(const c10::SymInt& sources) const {
    return index.defined() ? index.sym_size(0) : sources;
  }
};

struct EdgeReduceArgs {
  Tensor x;
  Edges edges;
  c10::SymInt count;
  std::string_view op;
  OptionalScalar initial, empty_value;
  OptionalDtype out_dtype;
  bool validate;

  static EdgeReduceArgs pack(const Tensor& x, const OptionalTensor& index,
                             const OptionalTensor& weights, const OptionalTensor& offsets,
                             const OptionalTensor& ends, const OptionalTensor& targets,
                             c10::SymInt count, std::string_view op, int64_t dim,
                             const OptionalScalar& initial, const OptionalScalar& empty_value,
                             OptionalDtype out_dtype, bool validate) {
    return {x,
            Edges::of(index, weights, offsets, ends, targets, dim),
            std::move(count),
            op,
            initial,
            empty_value,
            out_dtype,
            validate};
  }

  const char* caller() const { return edges.targets.defined() ? "scatter" : "segment_reduce"; }
  // Through the dispatcher.
  Tensor call() const;
  // Checks the arguments, and allocates the result.
  Tensor empty_result() const;
  // In differentiable operators, which write the gathered rows.
  Tensor unfused() const;
};

// The gradient of x, which has `sources` rows of `dtype`, or of the weights.
struct EdgeGradientArgs {
  Tensor grad;
  // Only the gradient of x through a sum or a mean can do without it.
  Tensor x;
  Edges edges;
  c10::SymInt sources;
  std::string_view op;
  OptionalScalar initial;
  at::ScalarType dtype;
  bool of_weights;

  static EdgeGradientArgs pack(const Tensor& grad, const OptionalTensor& x,
                               const OptionalTensor& index, const OptionalTensor& weights,
                               const OptionalTensor& offsets, const OptionalTensor& ends,
                               const OptionalTensor& targets, c10::SymInt sources,
                               std::string_view op, int64_t dim, const OptionalScalar& initial,
                               at::ScalarType dtype, bool of_weights) {
    return {grad,
            x.value_or(Tensor()),
            Edges::of(index, weights, offsets, ends, targets, dim),
            std::move(sources),
            op,
            initial,
            dtype,
            of_weights};
  }

  Tensor call() const;
  Tensor empty_result() const;
  Tensor unfused() const;
};

// index_select, with a deterministic gradient.
inline constexpr Dispatched<"torch_ext::_take_rows",
                            Tensor(const Tensor& x, const Tensor& index, int64_t dim)>
    kTakeRows;

Tensor empty_taken_rows(const Tensor& x, const Tensor& index, int64_t dim);
Tensor take_rows_unfused(const Tensor& x, const Tensor& index, int64_t dim);

template <auto kReduceKernel, auto kGradientKernel, auto kTakeKernel>
void implement_edge_operators(torch::Library& library, c10::DispatchKey key) {
  implement_packed<EdgeReduceArgs::pack, kReduceKernel>(library, kEdgeReduce.name(), key);
  implement_packed<EdgeGradientArgs::pack, kGradientKernel>(library, "_edge_gradient", key);
  library.impl(kTakeRows.name(), torch::dispatch(key, TORCH_FN(*kTakeKernel)));
}

// From arg results that count from a segment's start to the edges that `order` has there.
Tensor edge_numbers(const Tensor& positions, const Tensor& offsets, const Tensor& order,
                    int64_t dim);

// These read the indices, which synchronises on CUDA, and name the first bad position.
void validate_range(const char* caller, Named indices, int64_t size);
void validate_edges(const char* caller, const Edges& edges, int64_t sources, int64_t count);

// A tensor whose dimensions begin at `dim`, to broadcast with one of `rank` dimensions.
inline Tensor along(Tensor tensor, int64_t dim, int64_t rank) {
  while (dim + tensor.dim() < rank) tensor = tensor.unsqueeze(-1);
  return tensor;
}

}  // namespace torch_ext::ops
