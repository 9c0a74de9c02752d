// linear with precision="fp8".
#pragma once

#include "ops/products/gemm_operator.h"

namespace torch_ext::ops {

// Of an input [..., M, K] and a transposed weight, with autograd.
Tensor fp8_product(const GemmArgs& args, const Uncast& uncast);

}  // namespace torch_ext::ops
