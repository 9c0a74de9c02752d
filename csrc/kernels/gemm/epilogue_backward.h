#pragma once

#include "kernels/core/context.h"
#include "kernels/core/output.h"

namespace torch_ext::gemm {

// With g = grad * activation'(pre_activation), all that a backward pass needs besides its products.
// The matrices are `rows` by `cols`; all but `grad` may be absent.
struct EpilogueBackward {
  int64_t rows = 0;
  int64_t cols = 0;
  MatrixView grad;
  MatrixView pre_activation;  // Of grad's type.
  Activation activation = Activation::None;
  MatrixView c;

  MatrixView product_grad;  // g
  Output c_grad;            // Its alpha, which is the forward pass's beta, times g.
  MatrixView bias_grad;     // The sum of g's rows.
  MatrixView beta_grad;     // The sum of g * c.
};

// Reads grad once, and computes in fp32 unless that is fp64. The sums take a fixed order, and
// second launches where blocks share them.
void epilogue_backward(const EpilogueBackward& job, Context& context);

}  // namespace torch_ext::gemm
