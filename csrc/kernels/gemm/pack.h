#pragma once

#include "kernels/core/context.h"
#include "kernels/gemm/problem.h"

namespace torch_ext::gemm {

// The operand itself if it is aligned, else an aligned copy in scratch memory.
Operand pack_unless_aligned(const Operand& operand, Context& context);

}  // namespace torch_ext::gemm
