// How autocast treats the arguments of a product.
#pragma once

#include <ATen/autocast_mode.h>

#include "ops/products/gemm_operator.h"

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

template <class Op, auto kOperator, c10::DeviceType kDevice>
Tensor with_autocast(Op args) {
  const c10::impl::ExcludeDispatchKeyGuard once(
      at::autocast::get_autocast_dispatch_key_from_device_type(kDevice));
  GemmArgs& gemm = Op::gemm_of(args);
  Uncast uncast{autocast_operand(gemm.a, kDevice), autocast_operand(gemm.b, kDevice)};
  autocast_addend(gemm.scaling.c, kDevice);
  autocast_addend(gemm.bias, kDevice);
  if constexpr (std::is_same_v<Op, GemmArgs>) {
    // The CPU's fast bf16 products round their result, so there a layer's gradients are PyTorch's.
    const bool is_layer = !given(args.scaling.c) && args.scaling.alpha.is_number(1) &&
                          args.activation == Activation::None && !args.out_dtype;
    if (kDevice == at::kCPU && args.a.scalar_type() == at::kBFloat16 && is_layer) uncast = {};
    if (args.out_dtype != at::kFloat) autocast_bias_for_cublas(args.bias, args.a);
  }
  return kOperator(std::move(args), uncast);
}

template <class Op, auto kOperator>
Tensor without_autocast(Op&& args) {
  return kOperator(std::forward<Op>(args), {});
}

// An operator on which autocast acts, and which then calls kOperator(args, uncast).
template <class Op, auto kOperator>
void implement_outer(torch::Library& library, const std::string& name) {
  using enum c10::DispatchKey;
  implement_packed<Op, without_autocast<Op, kOperator>>(library, CompositeImplicitAutograd, name);
  implement_packed<Op, with_autocast<Op, kOperator, at::kCUDA>>(library, AutocastCUDA, name);
  implement_packed<Op, with_autocast<Op, kOperator, at::kCPU>>(library, AutocastCPU, name);
}

}  // namespace torch_ext::ops
