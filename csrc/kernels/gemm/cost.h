#pragma once

#include <cmath>

#include "kernels/gemm/cost_constants.h"
#include "kernels/gemm/plan.h"

namespace torch_ext::gemm {

// Limits overlap imperfectly, so times combine by a norm, a little above the largest.
template <class... Times>
double overlapped(Times... times) {
  const auto square = [](double x) { return x * x; };
  return std::sqrt(std::sqrt(std::sqrt((square(square(square(times))) + ...))));
}

// An estimate, in microseconds, good for ranking the plans of one shape.
double estimate_time(const Shape& shape, const Plan& plan, const CostConstants& cost = {});

// A factor on that, for a plan whose packed copies and partials take much memory.
double memory_penalty(const Shape& shape, const Plan& plan);

// Of a further kernel that streams so many bytes.
double estimate_pass(double bytes, const CostConstants& cost = {});

}  // namespace torch_ext::gemm
