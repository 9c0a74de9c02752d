// The cross-entropy of a product's rows, and its gradient.
#pragma once

#include "kernels/epilogues/launcher.h"

namespace torch_ext::blocks {

// Each vector has an element for each row of the product.
struct CrossEntropy {
  // Of 32 or 64 bits. One that is neither a column nor ignored fails a device assertion.
  MatrixView target;
  int64_t ignore_index;
  // Not both. 0 for none.
  float label_smoothing, softcap;
  float* losses;
  // The product's `out` times this and `gradient_unit`, a power of two, is the gradient of a row's
  // loss. Both may be absent.
  float* row_factors;
  float gradient_unit;
};

// For operands of up to 32 bits, and no size of 0. The product's `out` is padded to lines.
void cross_entropy(epilogues::Product logits, const CrossEntropy& loss, Context& context);

// to = from * the row's factor, in fp32. They are not empty, and `factors` is a row of fp32.
struct ScaledRows {
  int64_t rows, cols;
  MatrixView from, factors, to;
};
void scale_rows(const ScaledRows& rows, const Context& context);

}  // namespace torch_ext::blocks
