// The host's side of a plan that shifts: a is read where it lies, though its rows are unaligned.
#pragma once

#include "kernels/gemm/hopper/params.h"
#include "kernels/gemm/problem.h"

namespace torch_ext::gemm::hopper {

// Whether the operand could be such an a.
bool can_shift(const Operand& operand, Math math);

Shifts shifts_of(const Operand& operand, Math math);

// `jobs` has those of both operands, and b's tensor map.
ShiftedParams describe_phases(const Operand& operand, Math math, const TmaParams& jobs,
                              const Context& context);

// With the linear epilogue.
ShiftedLaunch launch_shifted;

}  // namespace torch_ext::gemm::hopper
