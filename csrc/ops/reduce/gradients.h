// The gradients of the segment operators.
#pragma once

#include "ops/reduce/checks.h"

namespace torch_ext::ops {

struct SegmentsAlong {
  Tensor offsets;
  OptionalTensor ends;
  int64_t dim;
};

// One fused operator, or, where a second derivative may follow, a formula that has one.
// `op` is min, max, prod or logsumexp; or softmax, with its result for x.
Tensor nonlinear_gradient(const Tensor& grad, const Tensor& x, std::string_view op,
                          const SegmentsAlong& segments, const OptionalScalar& initial);

}  // namespace torch_ext::ops
