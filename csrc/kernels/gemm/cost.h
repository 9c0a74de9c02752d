#pragma once

#include "kernels/gemm/plan.h"

namespace torch_ext::gemm {

// An estimate, in microseconds, good for ranking the plans of one shape.
double estimate_time(const Shape& shape, const Plan& plan);

}  // namespace torch_ext::gemm
