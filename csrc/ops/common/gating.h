// The step between the layers of an MLP, in ATen's differentiable operators.
#pragma once

#include "kernels/blocks/gating.h"
#include "ops/common/activation.h"
#include "ops/common/autograd.h"

namespace torch_ext::ops {

using blocks::Gating;

// The end of the schema of an operator that takes a Gating.
inline constexpr const char* kGatingOptions = "float? limit=None, float up_offset=0.0";

void check_gating(const char* op, const Gating& gating, bool is_gated);

void save_gating(AutogradContext* context, const Gating& gating);
Gating saved_gating(AutogradContext* context);

// The pre-activations, or their gradients. The gate is undefined if there is none.
struct Factors {
  Tensor up, gate;
};

// Of a matrix that has both: the gate's half first, or the gate's columns and the others in turn.
Factors factors_of(const Tensor& both, bool is_interleaved = false);

// In fp32 or fp64.
Tensor wide_hidden(const Gating& gating, const Factors& x);

// Rounded once.
inline Tensor hidden_of(const Gating& gating, const Factors& x) {
  return wide_hidden(gating, x).to(x.up.scalar_type());
}

// From the gradient of the hidden values. All gradients are fp32 or fp64.
Factors factor_gradients(const Gating& gating, const Tensor& grad, const Factors& x);

// `scores` has one for each row, or is undefined.
inline Tensor scored(const Tensor& x, const Tensor& scores) {
  return scores.defined() ? x.mul(scores.unsqueeze(1)) : x;
}

}  // namespace torch_ext::ops
