#pragma once

#include <cuda.h>

#include "kernels/core/context.h"
#include "kernels/core/matrix.h"

namespace torch_ext::gemm::hopper {

// It is swizzled if its rows are one line each.
struct Box {
  int rows;
  int row_bytes = kLineBytes;
};

// Describes a matrix with aligned rows to TMA. With `to_tf32`, loads round fp32 values to the
// nearest tf32, where the tensor cores would truncate.
CUtensorMap make_tensor_map(const MatrixView& matrix, const Coord& size, Box box,
                            const Context& context, bool to_tf32 = false);

}  // namespace torch_ext::gemm::hopper
