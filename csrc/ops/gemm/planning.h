#pragma once

#include "kernels/gemm/plan.h"

namespace torch_ext::ops {

// For all threads.
gemm::Forced forced_route();

// The fields of torch_ext._plan.Plan, in order.
std::vector<int64_t> to_fields(const gemm::Plan& plan);

}  // namespace torch_ext::ops
