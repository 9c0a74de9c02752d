// The gradient of a broadcast.
#pragma once

#include "ops/common/scaling.h"

namespace torch_ext::ops {

// factor * x, summed down to `shape` and rounded once.
Tensor scaled_sum_to(const Tensor& x, const Factor& factor, c10::SymIntArrayRef shape,
                     at::ScalarType dtype);

}  // namespace torch_ext::ops
