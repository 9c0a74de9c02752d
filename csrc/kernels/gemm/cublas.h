// gemm on GPUs and types that our own kernel does not serve.
#pragma once

#include "kernels/gemm/cublas_lt.h"
#include "kernels/gemm/parts.h"

namespace torch_ext::gemm {

// Takes k > 0. cuBLAS does as much of the epilogue as it can with one rounding, and we do the rest.
void run_cublas(Problem problem, Context& context, const MatrixView& kept_product = {});

// Its fast kernels take only rows of whole vectors, so the rest of a large product's is cut off.
// The sum is cut only where the result is the plain fp32 sums, to which the rest can be added.
std::optional<Cut> cut_for_cublas(const Problem& problem);

// Whether run_cublas first copies the operand.
bool cublas_packs(const Problem& problem, const Operand& operand);

// Slower, but a row's bits do not depend on the others: cuBLAS picks its kernel by shape and
// layout, so it is given the rows in blocks of one fixed shape and layout.
void run_cublas_batch_invariant(Problem problem, Context& context);

}  // namespace torch_ext::gemm
