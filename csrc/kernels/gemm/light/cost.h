#pragma once

#include "kernels/gemm/light/cost_constants.h"
#include "kernels/gemm/light/plan.h"

namespace torch_ext::gemm::light {

// Estimates in microseconds: of a light plan, and of the path that runs the product otherwise.
double estimate_time(const Shape& shape, const Plan& plan, const CostConstants& cost = {});
double estimate_otherwise(const Shape& shape, const CostConstants& cost = {});

}  // namespace torch_ext::gemm::light
