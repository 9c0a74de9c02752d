// One product by cuBLASLt.
#pragma once

#include "kernels/core/context.h"
#include "kernels/gemm/problem.h"

namespace torch_ext::gemm {

// What cuBLASLt may assume of each matrix's address and strides, in bytes. It picks its kernel, and
// so the result's bits, by these.
struct Alignments {
  int a = kVectorBytes;
  int b = kVectorBytes;
  int out = kVectorBytes;
};

// Takes k > 0, numbers for alpha and beta, and no activation. The matrices have plain rows, though
// c may repeat one. The bias is an aligned vector, and it and c have the type of `out`. Returns
// false, having written nothing, if this GPU has no kernel for the problem.
[[nodiscard]] bool multiply_by_cublas(const Problem& problem, const Alignments& alignments,
                                      Context& context);

}  // namespace torch_ext::gemm
