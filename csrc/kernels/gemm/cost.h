#pragma once

#include "kernels/gemm/cost_constants.h"
#include "kernels/gemm/plan.h"

namespace torch_ext::gemm {

// An estimate, in microseconds, good for ranking the plans of one shape.
double estimate_time(const Shape& shape, const Plan& plan, const CostConstants& cost = {});

// Of a further kernel that streams so many bytes.
double estimate_pass(double bytes, const CostConstants& cost = {});

}  // namespace torch_ext::gemm
