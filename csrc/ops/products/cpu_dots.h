// A product on the CPU as dot products, each added up in one fixed order.
#pragma once

#include "ops/common/checks.h"

namespace torch_ext::ops {

// a @ b in fp32 (fp64 for fp64), of `shape`. A row's bits do not depend on the other rows, which
// BLAS does not promise. A b that is contiguous along K is read as it is, without a wide copy.
Tensor multiply_by_dots(const Tensor& a, const Tensor& b, at::IntArrayRef shape);

}  // namespace torch_ext::ops
