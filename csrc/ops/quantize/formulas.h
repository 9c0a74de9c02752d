// Quantisation in ATen's operators. It gives the kernels' bits.
#pragma once

#include "ops/quantize/quantize.h"

namespace torch_ext::ops {

void quantize_by_formula(const Tensor& x, const Tensor& index, const Layouts& out);
void quantize_hidden_by_formula(const HiddenStep& step, const Layouts& out);
void quantize_hidden_backward_by_formula(const HiddenStep& step, const Tensor& grad,
                                         const HiddenGradients& out);

}  // namespace torch_ext::ops
