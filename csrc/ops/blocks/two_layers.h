// The two layers of an MLP in FP8, for one set of weights or for experts. The step between them
// runs inside the quantisation, so the hidden values and the gradients of the pre-activations reach
// memory only in FP8.
#pragma once

#include "ops/products/fp8_backward.h"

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

struct TwoLayers {
  // The first layer's rows, the gate's first: in one weight, or in `first` and `below`. The inner
  // width is whole blocks.
  Tensor first, below;
  Tensor down;
  bool is_gated;
  Activation activation;
  // Of experts. Each one's rows start on a block, and have a token, or -1, and a score.
  Tensor offsets, tokens, scores;

  Tensor pre_activations(const Quantized& input, const OptionalTensor& bias) const;
  // The rows take the shape of `like`, if that is defined.
  Tensor result(const Tensor& pre_activations, const GemmArgs& epilogue, const Tensor& like) const;

  // A gradient is wanted if it has a type.
  struct Dtypes {
    OptionalDtype input, first, down, bias;
    bool scores = false;
  };

  // Those of the input and the scores have a row for each of the pre-activations.
  struct Gradients {
    Tensor input, first, down, bias, scores;
  };

  // transposed_input() is called last, and only for the first weight's gradient.
  Gradients backward(const Tensor& grad, const Tensor& pre_activations, const Dtypes& wanted,
                     c10::function_ref<Quantized()> transposed_input) const;
};

}  // namespace torch_ext::ops
