#pragma once

#include "kernels/core/context.h"
#include "kernels/gemm/problem.h"

namespace torch_ext::gemm {

// Rows that start on a cache line are read in the fewest requests; short ones are not worth it.
inline int64_t packed_row_bytes(const Operand& operand) {
  const int64_t bytes = operand.storage_size().col * size_of(operand.view.dtype);
  return round_up(bytes, bytes > int64_t{4} * kLineBytes ? kLineBytes : kVectorBytes);
}

// Replaces each operand that is not aligned with an aligned copy in scratch memory, in one launch.
void pack_unaligned_operands(Problem& problem, Context& context);

}  // namespace torch_ext::gemm
