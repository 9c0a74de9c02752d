// Private operators that show the light kernels' planner to Python. They need no GPU.
#include "kernels/gemm/light/cost.h"
#include "ops/products/planning.h"

namespace torch_ext::ops {
namespace {

namespace light = gemm::light;

// Of contiguous operands, from a row as shape_of_row takes it.
light::Shape light_shape(c10::IntArrayRef row) {
  const int bytes = bytes_of_row(row);
  return {shape_of_row(row), bytes, bytes == 8 ? gemm::Path::Cublas : gemm::Path::Hopper};
}

// A plan of zeros stands for cuBLAS, which has no details.
at::Tensor estimate_light_times(const at::Tensor& rows, c10::ArrayRef<double> constants,
                                bool details) {
  const auto cost = to_constants<light::CostConstants>(constants);
  return describe_each(rows, details ? 2 + light::kFeatureCount : 1,
                       [&](c10::IntArrayRef shape, c10::IntArrayRef plan, double* to) {
                         if (plan.back() == 0) {
                           *to = light::estimate_cublas(light_shape(shape), cost);
                           return;
                         }
                         describe_plan(light_shape(shape), to_light_plan(plan), cost, details, to);
                       });
}

std::vector<std::vector<int64_t>> ranked_light_plans(c10::IntArrayRef row) {
  return ranked(light_shape(row), light::candidate_plans(light_shape(row)));
}

// No fields if the other path is chosen.
std::vector<int64_t> chosen_light_plan(c10::IntArrayRef row) {
  const auto plan = light::choose_plan(light_shape(row));
  return plan ? to_fields(*plan) : std::vector<int64_t>();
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
  library.def("_choose_light_plan(int[] shape) -> int[]", TORCH_FN(chosen_light_plan));
  library.def("_estimate_light_times(Tensor rows, float[] constants, bool details) -> Tensor",
              TORCH_FN(estimate_light_times));
}

}  // namespace torch_ext::ops
