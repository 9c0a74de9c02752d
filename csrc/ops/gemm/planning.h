#pragma once

#include <optional>

#include "kernels/gemm/plan.h"

namespace torch_ext::ops {

#ifdef TORCH_EXT_HOPPER
inline constexpr bool kBuiltForHopper = true;
#else
inline constexpr bool kBuiltForHopper = false;
#endif

// Set by tests and benchmarks, for all threads, to reach a path that would not be chosen.
struct GemmOverride {
  bool cublas = false;
  std::optional<gemm::Plan> plan;
};

GemmOverride gemm_override();

// The fields of torch_ext._plan.Plan, in order.
std::vector<int64_t> to_fields(const gemm::Plan& plan);

}  // namespace torch_ext::ops
