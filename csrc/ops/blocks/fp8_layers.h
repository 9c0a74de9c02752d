// The steps of the two layers in FP8. The step between them runs inside the quantisation, so the
// hidden values and the gradients of the pre-activations reach memory only in FP8. A compiler
// traces through all of it.
//
// The inner width is whole blocks, and each expert's places start on a block. The pre-activations
// are one matrix, with the gate's half first.
#pragma once

#include "ops/blocks/two_layers.h"

namespace torch_ext::ops {

// Zeros at the end of one of the last two dimensions, up to whole blocks. Every activation leaves
// a hidden value of 0 there.
Tensor padded_to_blocks(const Tensor& x, int64_t dim);
OptionalTensor padded_to_blocks(const OptionalTensor& x, int64_t dim);

// Of the values between the experts' layers. They are rounded before or after they meet a score,
// and fp16 has no range for that. FP8 keeps fewer digits than bf16 anyway.
inline at::ScalarType dtype_beside_scores(at::ScalarType dtype) {
  return dtype == at::kHalf ? at::kBFloat16 : dtype;
}

std::unique_ptr<TwoLayers> fp8_layers(Layers layers);

}  // namespace torch_ext::ops
