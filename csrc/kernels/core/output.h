// What happens to a product or a sum on its way to memory.
#pragma once

#include "kernels/core/matrix.h"

namespace torch_ext {

// A factor given by value, or by a device pointer that the kernel reads when it runs.
struct Scale {
  double value = 1;
  const void* pointer = nullptr;
  DType dtype = DType::Float;

  bool is_number(double number) const { return pointer == nullptr && value == number; }
};

// out = alpha * accumulated + beta * c + bias. `c` and `bias` may be absent.
struct Output {
  MatrixView out;
  MatrixView c;
  MatrixView bias;
  Scale alpha;
  Scale beta;

  Output transposed() const {
    return {out.transposed(), c.transposed(), bias.transposed(), alpha, beta};
  }
};

}  // namespace torch_ext
