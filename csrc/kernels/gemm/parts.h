// A product may run in parts, one after the other: where its packed operands would take too much
// memory, or to give cuBLAS whole vectors.
#pragma once

#include "kernels/gemm/plan.h"
#include "kernels/gemm/problem.h"

namespace torch_ext::gemm {

enum class Axis : uint8_t { Outer, Inner, Rows, Cols, Sum };

// As a plan does, it follows from sizes and strides, and not from addresses.
struct Cut {
  Axis axis;
  int64_t at;
};

// Where to halve the problem, if its plan needs that.
std::optional<Cut> cut_for(const Problem& problem, const Shape& shape, const Plan& plan);

// Along the sum, both parts have the whole output.
std::array<Problem, 2> parts_of(const Problem& problem, const Cut& cut);

}  // namespace torch_ext::gemm
