// The checks that gemm, linear and the blocks share.
#pragma once

#include "ops/common/checks.h"

namespace torch_ext::ops {

inline void check_operand_or_float(const char* op, const char* name, at::ScalarType dtype,
                                   const Tensor& operand) {
  if (is_fp8(operand.scalar_type())) {
    TORCH_CHECK(is_floating(dtype) && dtype != at::kDouble, op, ": expected ", name,
                " to be float16, bfloat16 or float32 beside FP8 operands, got ", dtype_name(dtype));
    return;
  }
  TORCH_CHECK(dtype == operand.scalar_type() || dtype == at::kFloat, op, ": expected ", name,
              " to be torch.float32 or the operands' ", dtype_name(operand.scalar_type()), ", got ",
              dtype_name(dtype));
}

inline void check_operands(const char* op, Named first, Named second) {
  check_floating(op, first.name, first.tensor.scalar_type());
  check_same_device(op, second, first);
  check_same_dtype(op, second, first);
}

inline void check_layer(const char* op, const Tensor& input, Named weight) {
  check_operands(op, {"input", input}, weight);
  const c10::SymIntArrayRef shape = weight.tensor.sym_sizes();
  TORCH_CHECK(shape.size() == 2, op, ": expected ", weight.name,
              " of shape [out_features, in_features], got ", shape);
  TORCH_CHECK(input.dim() > 0 && expect_equal(input.sym_size(-1), shape[1]), op,
              ": expected input of shape [..., ", shape[1], "] for ", weight.name, " of shape ",
              shape, ", got ", input.sym_sizes());
}

inline void check_bias(const char* op, Named bias, c10::SymIntArrayRef shape, Named operand) {
  check_same_device(op, bias, operand);
  check_operand_or_float(op, bias.name, bias.tensor.scalar_type(), operand.tensor);
  check_shape(op, bias, shape);
}

// The shape of `input`, with the weight's output features.
inline c10::SymDimVector layer_shape(const Tensor& input, const Tensor& weight) {
  c10::SymDimVector shape(input.sym_sizes());
  shape.back() = weight.sym_size(0);
  return shape;
}

inline void check_residual(const char* op, const Tensor& residual, const Tensor& input,
                           const Tensor& weight) {
  check_same_device(op, {"residual", residual}, {"input", input});
  check_operand_or_float(op, "residual", residual.scalar_type(), input);
  check_broadcasts_to(op, {"residual", residual}, layer_shape(input, weight));
}

}  // namespace torch_ext::ops
