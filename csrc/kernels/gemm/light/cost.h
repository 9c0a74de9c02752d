#pragma once

#include "kernels/gemm/correction.h"
#include "kernels/gemm/light/cost_constants.h"
#include "kernels/gemm/light/plan.h"

namespace torch_ext::gemm::light {

// In microseconds, and then the counts behind them.
struct Times {
  double busy, cache, memory, chain, finish;
  double blocks, waves, steps;
  double total = 0;
};

// These three are as the Hopper kernel's.
Times model_times(const Shape& shape, const Plan& plan, const CostConstants& cost = {});
inline constexpr size_t kFeatureCount = 38;
Features<kFeatureCount> features_of(const Shape& shape, const Plan& plan, const Times& times);
double estimate_time(const Shape& shape, const Plan& plan);

double estimate_cublas(const Shape& shape, const CostConstants& cost = {});

}  // namespace torch_ext::gemm::light
