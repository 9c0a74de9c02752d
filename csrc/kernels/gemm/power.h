// A run of large products holds the GPU at its power limit, where a plan that moves fewer bytes
// keeps a higher clock. `python -m benchmarks.refit` rewrites the numbers.
#pragma once

#include <cmath>

#include "kernels/gemm/plan.h"

namespace torch_ext::gemm {

// Logarithms of a factor, for each line of a k block that goes into 128 x 128 results.
struct PowerConstants {
  double per_received_line = 0.000305;
  // On top, for one that the SM asks L2 for itself.
  double per_requested_line = 0.000281;
};

// The products that these were measured on.
inline bool is_limited_by_power(const Shape& shape) {
  constexpr double kLeastMultiplications = 1e11;
  constexpr int64_t kLeastSide = 1024;
  return traits_of(shape.math).bytes() == 2 && shape.batch == 1 &&
         std::min({shape.m, shape.n, shape.k}) >= kLeastSide &&
         static_cast<double>(shape.m * shape.n) * static_cast<double>(shape.k) >=
             kLeastMultiplications;
}

// What a plan's time counts for when plans are compared.
inline double power_factor(const Shape& shape, const Plan& plan) {
  if (!is_limited_by_power(shape)) return 1;
  constexpr PowerConstants kCost;
  const double rows = plan.tile_rows();
  const double cols = plan.tile_cols();
  const double requested = rows / plan.cluster_cols + cols / plan.cluster_rows;
  return std::exp((kCost.per_received_line * (rows + cols) + kCost.per_requested_line * requested) *
                  128 * 128 / (rows * cols));
}

}  // namespace torch_ext::gemm
