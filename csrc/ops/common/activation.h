// The activations by name, and in ATen's differentiable operators.
#pragma once

#include "kernels/core/output.h"
#include "ops/common/checks.h"

namespace torch_ext::ops {

using ActivationName = std::optional<std::string_view>;

Activation parse_activation(ActivationName name, const char* op = "gemm");
// For an operator that needs one.
Activation parse_activation_of(const char* op, std::string_view name);
ActivationName name_of(Activation activation);

Tensor activate(Activation activation, const Tensor& x);

// grad times the derivative at x.
Tensor activate_backward(Activation activation, const Tensor& grad, const Tensor& x);

}  // namespace torch_ext::ops
