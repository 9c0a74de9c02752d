// What the operators that show the planners to Python share.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>
#include <torch/library.h>

#include <bit>

#include "kernels/gemm/light/plan.h"
#include "ops/common/forced.h"

namespace torch_ext::ops {

// The fields of torch_ext._ops.plan.Plan and LightPlan, in order.
std::vector<int64_t> to_fields(const gemm::Plan& plan);
std::vector<int64_t> to_fields(const gemm::light::Plan& plan);
gemm::light::Plan to_light_plan(c10::IntArrayRef fields);

// A row is (batch, M, N, K, whether a and b are K-major, half, tf32, fp32 or fp64 as 0 to 3, SMs,
// the bytes of the result and of c, whether it has GELU).
gemm::Shape shape_of_row(c10::IntArrayRef row);
int bytes_of_row(c10::IntArrayRef row);

// Of each such row, which a plan's fields follow.
at::Tensor estimate_each(const at::Tensor& rows,
                         c10::function_ref<double(c10::IntArrayRef, c10::IntArrayRef)> estimate);

template <class Constants>
Constants to_constants(c10::ArrayRef<double> given) {
  std::array<double, sizeof(Constants) / sizeof(double)> values{};
  TORCH_CHECK(given.size() == values.size(), "expected the ", values.size(),
              " constants of this build, got ", given.size());
  std::ranges::copy(given, values.begin());
  return std::bit_cast<Constants>(values);
}

// The plans' fields, the cheapest first.
template <class Plan, class Estimate>
std::vector<std::vector<int64_t>> ranked(std::vector<Plan> plans, Estimate estimate) {
  std::ranges::stable_sort(plans, {}, estimate);
  std::vector<std::vector<int64_t>> rows(plans.size());
  std::ranges::transform(plans, rows.begin(), [](const Plan& plan) { return to_fields(plan); });
  return rows;
}

}  // namespace torch_ext::ops
