#pragma once

#include "kernels/gemm/groups.h"

namespace torch_ext::gemm {

inline int64_t packed_row_bytes(const Operand& operand) {
  const int bytes = size_of(operand.view.dtype);
  return packed_row_elements(operand.storage_size().col, bytes) * bytes;
}

// Replaces the chosen operands with aligned copies in scratch memory, and so any segment that is
// not aligned or lies another way than the first.
void pack_operands(Problem& problem, bool packs_a, bool packs_b, Context& context);

// The same for FP8, whose copy is K-major however the operand lies. With groups that cut the sum,
// group g moves on by g k blocks, and the rest of the blocks that it touches is zeros.
void pack_fp8(Operand& operand, const Groups* groups, Context& context);

}  // namespace torch_ext::gemm
