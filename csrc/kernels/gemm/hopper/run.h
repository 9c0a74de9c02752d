#pragma once

#include "kernels/core/context.h"
#include "kernels/gemm/plan.h"
#include "kernels/gemm/problem.h"

namespace torch_ext::gemm::hopper {

// For operands of 16 or 32 bits.
Math math_of(const Problem& problem);

// The same before and after the operands are packed.
Shape shape_of(const Problem& problem, int split_k, int sm_count);

// Runs a problem with aligned operands of 16 or 32 bits and k > 0 on an sm_90 device.
void run(const Problem& problem, const Plan& plan, Context& context);

}  // namespace torch_ext::gemm::hopper
