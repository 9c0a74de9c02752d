// How autocast treats the arguments of a product.
#pragma once

#include <ATen/autocast_mode.h>

#include "ops/common/device.h"
#include "ops/common/scaled_operator.h"

namespace torch_ext::ops {

// Returns the former tensor if that is fp32 and takes a gradient. The gradient then comes from the
// kernel in fp32, which spares a rounding and a pass to widen it.
inline Tensor autocast_operand(Tensor& operand, c10::DeviceType device) {
  const Tensor before = std::exchange(
      operand,
      at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), operand, device));
  return before.scalar_type() == at::kFloat && tracks_gradient(before) ? before : Tensor();
}

// What autocast_operand gave for each.
struct Uncast {
  Tensor a, b;
};

// Runs a product on its cast operands, and sends their gradients to the uncast ones.
template <class Op, auto kRunWithGradientsFor>
Tensor run_with_uncast(const typename Op::Args& args, const Uncast& uncast) {
  if (!(uncast.a.defined() || uncast.b.defined()) || !tracks_gradient(args) || has_tangent(args))
    return call_flat(args, ScaledOperator<Op>::call);
  return kRunWithGradientsFor(args, uncast.a.defined() ? uncast.a : Op::product(args).a,
                              uncast.b.defined() ? uncast.b : Op::product(args).b);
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
