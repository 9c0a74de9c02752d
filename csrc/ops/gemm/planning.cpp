// Private operators that show the planner and the scheduler to Python. They need no GPU.
#include "ops/gemm/planning.h"

#include <c10/util/Synchronized.h>
#include <torch/library.h>

#include "kernels/gemm/scheduler.h"

namespace torch_ext::ops {
namespace {

using Row = std::vector<int64_t>;

c10::Synchronized<GemmOverride> current_override;

// The fields of torch_ext._plan.Plan, in order.
gemm::Plan to_plan(c10::IntArrayRef fields) {
  TORCH_CHECK(fields.size() == 10, "expected a plan of 10 fields, got ", fields);
  const auto field = [&](size_t i) { return static_cast<int>(fields[i]); };
  const gemm::Plan plan{
      {field(0), field(1)}, field(2) != 0, field(3), field(4), field(5) != 0, field(6),
      field(7) != 0,        field(8) != 0, field(9)};
  TORCH_CHECK(std::ranges::count(gemm::kConsumerShapes, plan.consumer) == 1 &&
                  plan.cluster_rows >= 1 && plan.cluster_cols >= 1 && plan.cluster_size() <= 2 &&
                  plan.split_k >= 1 && !(plan.stream_k && plan.split_k > 1) &&
                  (!plan.compact || plan.consumer.is_narrow()),
              "no kernel runs the plan ", fields);
  return plan;
}

void set_override(bool cublas, c10::OptionalArrayRef<int64_t> plan) {
  const GemmOverride value{cublas, plan ? std::optional(to_plan(*plan)) : std::nullopt};
  current_override.withLock([&](GemmOverride& current) { current = value; });
}

std::vector<Row> consumer_shapes() {
  std::vector<Row> shapes;
  shapes.reserve(gemm::kConsumerShapes.size());
  for (const auto& shape : gemm::kConsumerShapes) shapes.push_back({shape.rows, shape.cols});
  return shapes;
}

}  // namespace

GemmOverride gemm_override() {
  return current_override.withLock([](const GemmOverride& current) { return current; });
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  library.def("_override_gemm(bool cublas, int[]? plan) -> ()", TORCH_FN(set_override));
  library.def("_gemm_consumer_shapes() -> int[][]", TORCH_FN(consumer_shapes));
}

}  // namespace torch_ext::ops
