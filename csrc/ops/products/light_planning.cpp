// Private operators that show the light kernels' planner to Python. They need no GPU.
#include "kernels/gemm/light/cost.h"
#include "ops/products/planning.h"

namespace torch_ext::ops {
namespace {

namespace light = gemm::light;

// Of contiguous operands, from a row as estimate_each takes it.
light::Shape light_shape(c10::IntArrayRef row) {
  const int bytes = bytes_of_row(row);
  return {shape_of_row(row), bytes, bytes == 8 ? gemm::Path::Cublas : gemm::Path::Hopper};
}

// A plan of zeros stands for the path that runs the product otherwise.
at::Tensor estimate_light_times(const at::Tensor& rows, c10::ArrayRef<double> constants) {
  const auto cost = to_constants<light::CostConstants>(constants);
  return estimate_each(rows, [&](c10::IntArrayRef shape, c10::IntArrayRef plan) {
    return plan.back() == 0 ? light::estimate_otherwise(light_shape(shape), cost)
                            : light::estimate_time(light_shape(shape), to_light_plan(plan), cost);
  });
}

std::vector<std::vector<int64_t>> ranked_light_plans(c10::IntArrayRef row) {
  const light::Shape shape = light_shape(row);
  return ranked(light::candidate_plans(shape),
                [&](const light::Plan& plan) { return light::estimate_time(shape, plan); });
}

}  // namespace

light::Plan to_light_plan(c10::IntArrayRef fields) {
  TORCH_CHECK(fields.size() == 7, "expected a light plan of 7 fields, got ", fields);
  const auto field = [&](size_t i) { return static_cast<int>(fields[i]); };
  const light::Plan plan{field(0) != 0 ? gemm::Path::Stream : gemm::Path::Direct,
                         field(1),
                         field(2),
                         field(3),
                         field(4),
                         field(5),
                         field(6)};
  TORCH_CHECK(plan.has_kernel(2), "no kernel runs the plan ", fields);
  return plan;
}

std::vector<int64_t> to_fields(const light::Plan& plan) {
  return {plan.path == gemm::Path::Stream,
          plan.rows,
          plan.cols,
          plan.row_warps,
          plan.col_warps,
          plan.k_lanes,
          plan.slices};
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  library.def("_rank_light_plans(int[] shape) -> int[][]", TORCH_FN(ranked_light_plans));
  library.def("_estimate_light_times(Tensor rows, float[] constants) -> Tensor",
              TORCH_FN(estimate_light_times));
}

}  // namespace torch_ext::ops
