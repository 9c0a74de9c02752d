#pragma once

#include "kernels/core/context.h"
#include "kernels/gemm/plan.h"
#include "kernels/gemm/problem.h"

namespace torch_ext::gemm::hopper {

// For operands of 16 or 32 bits.
Math math_of(const Problem& problem);

// The same before and after the operands are packed.
Shape shape_of(Problem problem, int split_k, const Context& context);

// Runs a problem with operands of 16 or 32 bits and k > 0, where the target is Wgmma.
void run(Problem problem, const Plan& plan, Context& context);

}  // namespace torch_ext::gemm::hopper
