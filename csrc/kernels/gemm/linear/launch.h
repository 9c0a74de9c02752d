// The Hopper kernels with the linear epilogue. It has every tile, so they are compiled in several
// files, side by side.
#pragma once

#include "kernels/gemm/hopper/params.h"

namespace torch_ext::gemm::hopper {

template <Math kMath>
void launch_linear(ConsumerShape shape, const DenseParams& params, const Context& context);

// Adds up the partials of the split tiles, and runs the epilogue.
void finish_split_tiles(const DenseParams& params, const Context& context);

}  // namespace torch_ext::gemm::hopper
