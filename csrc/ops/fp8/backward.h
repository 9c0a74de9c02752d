// What the backward passes in FP8 share.
#pragma once

#include "ops/blocks/block.h"
#include "ops/fp8/quantize.h"

namespace torch_ext::ops {

// The running node's first input, from its transposed copy. Second derivatives flow on to the
// input itself, which was not kept.
inline Tensor restored_input(const Quantized& transposed, c10::SymIntArrayRef shape,
                             at::ScalarType dtype) {
  const c10::SymInt rows = c10::multiply_integers(shape.slice(0, shape.size() - 1));
  Tensor input = transposed.dequantized(rows).t().reshape_symint(shape).to(dtype, false, true);
  if (c10::GradMode::is_enabled()) {
    const torch::autograd::Edge& edge = torch::autograd::get_current_node()->next_edge(0);
    if (edge.is_valid()) torch::autograd::impl::set_gradient_edge(input, edge);
  }
  return input;
}

// grad.T @ input, from their transposed layouts. It lies as the weight does, so that autograd keeps
// it without a copy.
inline Tensor weight_gradient_of(const Quantized& grad, const Quantized& input, bool by_columns,
                                 const GemmArgs& epilogue, const Tensor& offsets = {}) {
  return by_columns ? run_scaled_gemm(product_of(input, grad, epilogue, offsets)).mT()
                    : run_scaled_gemm(product_of(grad, input, epilogue, offsets));
}

}  // namespace torch_ext::ops
