#pragma once

#include "kernels/core/context.h"
#include "kernels/core/output.h"

namespace torch_ext::reduce {

// `count` views like `first`, `stride` elements apart.
struct Partials {
  MatrixView first;
  int64_t count = 0;
  int64_t stride = 0;
};

// Runs the linear epilogue on the sum of the partials. With one partial, that is all it does.
void splitk_reduce(const Coord& size, const Partials& partials, const Output& output,
                   Context& context);

}  // namespace torch_ext::reduce
