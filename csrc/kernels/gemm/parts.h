// A product whose packed operands would take too much memory runs in parts, one after the other.
#pragma once

#include "kernels/gemm/plan.h"
#include "kernels/gemm/problem.h"

namespace torch_ext::gemm {

enum class Axis : uint8_t { Outer, Inner, Rows, Cols, Sum };

// Along which to halve the problem, if its plan needs that. As the plan does, it follows from sizes
// and strides, and not from addresses.
std::optional<Axis> axis_to_cut(const Problem& problem, const Shape& shape, const Plan& plan);

// Along the sum, both halves have the whole output.
std::array<Problem, 2> halves_of(const Problem& problem, Axis axis);

}  // namespace torch_ext::gemm
