// What the backward passes in FP8 share.
#pragma once

#include "ops/common/steps.h"
#include "ops/products/scaled.h"

namespace torch_ext::ops {

// The running node's first input, from its transposed copy.
inline Tensor restored_input(const Quantized& transposed, const SavedInputs& inputs,
                             at::ScalarType dtype) {
  const c10::SymIntArrayRef shape = inputs.shape(0);
  const c10::SymInt rows = c10::multiply_integers(shape.slice(0, shape.size() - 1));
  return inputs.in_place_of(0, transposed.dequantized(rows).t().reshape_symint(shape).to(dtype));
}

// grad.T @ input, from their transposed layouts. It lies as the weight does, so that autograd keeps
// it without a copy.
inline Tensor weight_gradient_of(const Quantized& grad, const Quantized& input, bool by_columns,
                                 const GemmArgs& epilogue, const Tensor& offsets = {}) {
  return by_columns ? run_scaled_gemm(product_of(input, grad, epilogue, offsets)).mT()
                    : run_scaled_gemm(product_of(grad, input, epilogue, offsets));
}

}  // namespace torch_ext::ops
