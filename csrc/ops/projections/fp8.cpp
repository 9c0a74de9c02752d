// The backward products of _projections in FP8.
#include "ops/products/scaled.h"
#include "ops/projections/projections.h"

namespace torch_ext::ops {

Fp8Gradients::Fp8Gradients(at::TensorList parts, bool for_weights, bool for_input)
    : layouts_(quantize_joined(
          parts, -1, {only_if(for_input, Grain::Row), only_if(for_weights, Grain::Row)})) {}

Tensor Fp8Gradients::of_weights(const Quantized& input, int64_t first, int64_t count,
                                at::ScalarType dtype) const {
  const Quantized rows = part_of({.transposed = layouts_.transposed}, -1, first, count).transposed;
  return run_scaled_gemm(product_of(rows, input, {.out_dtype = dtype}));
}

Tensor Fp8Gradients::of_input(Quantized kept, at::TensorList weights, at::ScalarType dtype) {
  const Quantized rows = std::exchange(layouts_, {}).plain;
  if (!kept) kept = quantize_joined(weights, -2, {.transposed = kWeightGrain}).transposed;
  return run_scaled_gemm(product_of(rows, kept, {.out_dtype = dtype}));
}

}  // namespace torch_ext::ops
