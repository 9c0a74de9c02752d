// The route that tests and benchmarks force on the products, for all threads.
#pragma once

#include <optional>

#include "kernels/gemm/light/plan.h"

namespace torch_ext::ops {

void force_route(const gemm::Forced& forced, const std::optional<gemm::light::Plan>& light_plan);

gemm::Forced forced_route();
std::optional<gemm::light::Plan> forced_light_plan();

}  // namespace torch_ext::ops
