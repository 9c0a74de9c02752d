#pragma once

#include "kernels/core/context.h"
#include "kernels/gemm/problem.h"

namespace torch_ext::gemm {

inline int64_t packed_row_bytes(const Operand& operand) {
  const int bytes = size_of(operand.view.dtype);
  return packed_row_elements(operand.storage_size().col, bytes) * bytes;
}

// Replaces each operand that is not aligned with an aligned copy in scratch memory, in one launch.
void pack_unaligned_operands(Problem& problem, Context& context);

}  // namespace torch_ext::gemm
