#pragma once

#include "kernels/core/linear_epilogue.cuh"
#include "kernels/gemm/hopper/dense.cuh"
#include "kernels/gemm/linear/launch.h"

namespace torch_ext::gemm::hopper {

template <Math kMath>
void launch_linear(ConsumerShape shape, const DenseParams& params, const Context& context) {
  launch_tile<TmaProducer<kMath>, LinearEpilogue<float>, kMath, every_tile>(shape, params, context);
}

}  // namespace torch_ext::gemm::hopper
