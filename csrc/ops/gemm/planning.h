#pragma once

#include <optional>

#include "kernels/gemm/plan.h"

namespace torch_ext::ops {

// Set by tests and benchmarks, for all threads, to reach a path that would not be chosen.
struct GemmOverride {
  bool cublas = false;
  std::optional<gemm::Plan> plan;
};

GemmOverride gemm_override();

// The fields of torch_ext._plan.Plan, in order.
std::vector<int64_t> to_fields(const gemm::Plan& plan);

}  // namespace torch_ext::ops
