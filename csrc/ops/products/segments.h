// A product whose operands lie in several tensors, on any device.
#pragma once

#include "ops/common/checks.h"

namespace torch_ext::ops {

// out = the sum over k of inputs[k] @ weights[k * across + n].T, plus the bias. The results for
// each n lie side by side, and start on lines. What lies between them may be overwritten.
struct Segments {
  at::TensorList inputs, weights;
  OptionalTensor bias;

  int64_t across() const { return std::ssize(weights) / std::ssize(inputs); }
};

// Of checked arguments.
void multiply_segments(const Segments& segments, const Tensor& out);
void multiply_segments_cuda(const Segments& segments, const Tensor& out);

}  // namespace torch_ext::ops
