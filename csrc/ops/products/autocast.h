// How autocast treats the arguments of a product.
#pragma once

#include <ATen/autocast_mode.h>

#include "ops/common/checks.h"
#include "ops/common/device.h"

namespace torch_ext::ops {

// Returns the former tensor if that is fp32 and takes a gradient. The gradient then comes from the
// kernel in fp32, which spares a rounding and a pass to widen it.
inline Tensor autocast_operand(Tensor& operand, c10::DeviceType device) {
  const Tensor before = std::exchange(
      operand,
      at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), operand, device));
  return before.scalar_type() == at::kFloat && tracks_gradient(before) ? before : Tensor();
}

// An fp32 addend stays, since the kernel reads it as it is.
inline void autocast_addend(OptionalTensor& addend, c10::DeviceType device) {
  if (given(addend) && addend->scalar_type() != at::kFloat) autocast_operand(*addend, device);
}

// cuBLAS takes only a bias of the result's type, so there it is cast as in PyTorch.
inline void autocast_bias_for_cublas(OptionalTensor& bias, const Tensor& operand) {
  if (given(bias) && is_floating(operand.scalar_type()) && operand.is_cuda() &&
      !can(operand.device(), Ability::Multiply, operand.scalar_type())) {
    autocast_operand(*bias, at::kCUDA);
  }
}

}  // namespace torch_ext::ops
