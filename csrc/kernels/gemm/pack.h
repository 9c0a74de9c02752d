#pragma once

#include "kernels/core/context.h"
#include "kernels/gemm/problem.h"

namespace torch_ext::gemm {

inline int64_t packed_row_bytes(const Operand& operand) {
  const int bytes = size_of(operand.view.dtype);
  return packed_row_elements(operand.storage_size().col, bytes) * bytes;
}

// Replaces the chosen operands with aligned copies in scratch memory, in one launch.
void pack_operands(Problem& problem, bool packs_a, bool packs_b, Context& context);

}  // namespace torch_ext::gemm
