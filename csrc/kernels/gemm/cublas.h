#pragma once

#include <cublas_v2.h>

#include "kernels/core/context.h"
#include "kernels/gemm/problem.h"

namespace torch_ext::gemm {

// The product from cuBLAS, then our epilogue if one is needed. Takes aligned operands, k > 0 and a
// handle on the context's stream, whose math mode decides on tf32.
void run_cublas(const Problem& problem, cublasHandle_t handle, Context& context);

// Slower, but a row's bits do not depend on the others: cuBLAS picks its kernel by shape and
// layout, so it is given the rows in blocks of one fixed shape and layout.
void run_cublas_batch_invariant(const Problem& problem, cublasHandle_t handle, Context& context);

}  // namespace torch_ext::gemm
