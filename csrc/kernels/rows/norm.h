// RMSNorm and LayerNorm over the rows of a matrix, which is not empty. The matrices may have any
// floating types. They are fastest with aligned rows.
#pragma once

#include "kernels/core/context.h"

namespace torch_ext::rows {

// normalised(input) * (weight + offset). An absent weight counts as 1.
struct Norm {
  int64_t rows, cols;
  MatrixView input, weight;
  double eps, offset;
  // Subtracts each row's mean first.
  bool centers;
};

// With a residual it normalises the sum, as that is stored. Without, a sum is the input's copy.
struct NormForward : Norm {
  MatrixView bias, residual;
  MatrixView result, sum;
  // In place of the result, for a kernel that goes on: each row's mean or 0, and its factor.
  float2* statistics = nullptr;
};

// The input is the sum, if there was one. Any gradient but the first may be absent.
struct NormBackward : Norm {
  MatrixView grad, sum_grad;
  // The first two get the same values, each in its own type.
  MatrixView input_grad, residual_grad, weight_grad, bias_grad;
};

void norm_forward(const NormForward& job, const Context& context);
void norm_backward(const NormBackward& job, Context& context);

}  // namespace torch_ext::rows
