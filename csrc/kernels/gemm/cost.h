#pragma once

#include <cmath>

#include "kernels/gemm/cost_constants.h"
#include "kernels/gemm/plan.h"

namespace torch_ext::gemm {

inline constexpr int kSectorBytes = 32;

// Limits overlap imperfectly, so times combine by a norm, a little above the largest.
template <class... Times>
double overlapped(Times... times) {
  const auto square = [](double x) { return x * x; };
  return std::sqrt(std::sqrt(std::sqrt((square(square(square(times))) + ...))));
}

// An estimate, in microseconds, good for ranking the plans of one shape.
double estimate_time(const Shape& shape, const Plan& plan, const CostConstants& cost = {});

// The bytes that a plan takes beside the result. Partials that the caller asks for do not count.
struct Scratch {
  double copy_of_a, copy_of_b, partials;

  double copies() const { return copy_of_a + copy_of_b; }
  double total() const { return copies() + partials; }
};
Scratch scratch_of(const Shape& shape, const Plan& plan);

// What to add to the estimated `time` of a plan that exceeds the shape's allowance.
double memory_penalty(const Shape& shape, const Plan& plan, double time);

// The estimate with that penalty, by which plans are chosen.
inline double weigh(const Shape& shape, const Plan& plan) {
  const double time = estimate_time(shape, plan);
  return time + memory_penalty(shape, plan, time);
}

// Of a further kernel that streams so many bytes, on the shape's device.
double estimate_pass(const Shape& shape, double bytes, const CostConstants& cost = {});

}  // namespace torch_ext::gemm
