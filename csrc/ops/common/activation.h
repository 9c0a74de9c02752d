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
Tensor activate_backward(Activation activation, const Tensor& grad, Tensor x);

// In fp32 or fp64, of a pre-activation that may have overflowed to -inf in fp16.
Tensor activate_rounded(Activation activation, const Tensor& x);

// In ATen's operators, rounded once. `gate` may be undefined.
Tensor hidden_of(Activation activation, const Tensor& up, const Tensor& gate);

// The gate's half and the other one.
std::pair<Tensor, Tensor> halves_of(const Tensor& pre_activations);

}  // namespace torch_ext::ops
