// What the operators that show the planners to Python share.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>
#include <torch/library.h>

#include <bit>

#include "kernels/gemm/correction.h"
#include "kernels/gemm/light/plan.h"
#include "ops/common/forced.h"

namespace torch_ext::ops {

// The fields of torch_ext._ops.plan.Plan and LightPlan, in order.
std::vector<int64_t> to_fields(const gemm::Plan& plan);
std::vector<int64_t> to_fields(const gemm::light::Plan& plan);
gemm::light::Plan to_light_plan(c10::IntArrayRef fields);

// A row has the fields of torch_ext._ops.plan.Shape.
gemm::Shape shape_of_row(c10::IntArrayRef row);
int bytes_of_row(c10::IntArrayRef row);

// For each such row, which a plan's fields follow, `describe` writes so many numbers.
at::Tensor describe_each(
    const at::Tensor& rows, size_t count,
    c10::function_ref<void(c10::IntArrayRef shape, c10::IntArrayRef plan, double* to)> describe);

// The model's time with the given constants. The details are the planner's estimate, with the
// constants that it was built with, and the features.
void describe_plan(const auto& shape, const auto& plan, const auto& cost, bool has_details,
                   double* to) {
  const auto times = model_times(shape, plan, cost);
  to[0] = times.total;
  if (!has_details) return;
  to[1] = estimate_time(shape, plan);
  std::ranges::copy(features_of(shape, plan, times), to + 2);
}

template <class Constants>
Constants to_constants(c10::ArrayRef<double> given) {
  std::array<double, sizeof(Constants) / sizeof(double)> values{};
  TORCH_CHECK(given.size() == values.size(), "expected the ", values.size(),
              " constants of this build, got ", given.size());
  std::ranges::copy(given, values.begin());
  return std::bit_cast<Constants>(values);
}

// The plans' fields: the chosen one's, and then the others' by the model's time.
template <class Shape, class Plan>
std::vector<std::vector<int64_t>> ranked(const Shape& shape, std::vector<Plan> plans) {
  const Plan chosen = gemm::fastest_of(shape, plans).plan;
  std::ranges::stable_sort(plans, {}, [&](const Plan& plan) {
    return plan == chosen ? 0 : model_times(shape, plan).total;
  });
  std::vector<std::vector<int64_t>> rows(plans.size());
  std::ranges::transform(plans, rows.begin(), [](const Plan& plan) { return to_fields(plan); });
  return rows;
}

}  // namespace torch_ext::ops
