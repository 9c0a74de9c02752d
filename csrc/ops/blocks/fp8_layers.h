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

class Fp8Layers final : public TwoLayers {
 public:
  using TwoLayers::TwoLayers;

 private:
  Operand operand_of(const Tensor& rows, const Wanted& layouts,
                     const c10::SymInt& cols) const override;
  std::pair<Tensor, Operand> to_hidden(const Operand& input, const Factors& bias,
                                       bool keeps) const override;
  Tensor from_hidden(const Operand& hidden, const GemmArgs& last,
                     const Tensor& like) const override;
  Gradients through_hidden(Operand& grad, const Tensor& pre_activations,
                           const Request& wanted) const override;
  Tensor to_input(Operand& grads, at::ScalarType dtype) const override;
  Tensor sum_over_rows(const Operand& x, const Operand& y, at::ScalarType dtype) const override;
  Factors first_gradients(const Operand& grads, const Operand& input,
                          const Request& wanted) const override;
  Factors bias_gradients(const Operand& grads, at::ScalarType dtype) const override;

  Layouts quantized_first(const Wanted& layouts) const;
  Tensor multiply(const Quantized& a, const Quantized& b, const GemmArgs& epilogue) const;
  Factors dealt_out(const Tensor& joined) const;
};

}  // namespace torch_ext::ops
