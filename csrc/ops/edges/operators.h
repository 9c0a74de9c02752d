// The operators over the edges of a graph, beside EdgeReduce.
#pragma once

#include "ops/reduce/operators.h"

namespace torch_ext::ops {

// The gradient of x, which has `sources` rows of `dtype`, or of the weights.
struct EdgeGradient {
  static constexpr const char* kName = "_edge_gradient";
  Tensor grad;
  // Only the gradient of x through a sum or a mean can do without it.
  TensorOrNone x;
  Edges edges;
  c10::SymInt sources;
  std::string_view op;
  OptionalScalar initial;
  at::ScalarType dtype;
  bool of_weights;

  static auto fields(auto& x) {
    auto& [index, weights, offsets, ends, targets, dim] = x.edges;
    return std::tie(x.grad, x.x, index, weights, offsets, ends, targets, x.sources, x.op, dim,
                    x.initial, x.dtype, x.of_weights);
  }

  Tensor empty_result() const;
  Tensor unfused() const;
};

// index_select, with a deterministic gradient.
struct TakeRows {
  static constexpr const char* kName = "_take_rows";
  Tensor x, index;
  int64_t dim;

  static auto fields(auto& x) { return std::tie(x.x, x.index, x.dim); }

  Tensor empty_result() const;
  Tensor unfused() const;
};

// kKernel(args) takes each of the three.
template <auto kKernel>
void implement_edge_operators(torch::Library& library, c10::DispatchKey key) {
  implement_packed<EdgeReduce, kKernel>(library, key);
  implement_packed<EdgeGradient, kKernel>(library, key);
  implement_packed<TakeRows, kKernel>(library, key);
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
