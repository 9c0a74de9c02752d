// The products of an MLP, or of experts, that have the step between the layers as their epilogue.
#pragma once

#include "kernels/blocks/gating.h"
#include "kernels/epilogues/launcher.h"

namespace torch_ext::blocks {

// The product is the pre-activations. If it has factors, they are `up` and then the gate.
void hidden_forward(epilogues::Product product, const Gating& gating, const MatrixView& hidden,
                    Context& context);

// Matrices of the product's size and type. Those of the gate are absent without one.
struct HiddenBackward {
  MatrixView up, gate;
  MatrixView up_grad, gate_grad;
  // Computed again, unless it is absent.
  MatrixView hidden;
  // Absent, or a row for `up` and one for any gate. Not for experts.
  MatrixView bias_grads;
  // Of experts: a factor for each row of the hidden values, and its gradient, in fp32 or fp64.
  Buffer scores, score_grads;
};

// The product is the gradient of the hidden values.
void hidden_backward(epilogues::Product product, const Gating& gating,
                     const HiddenBackward& tensors, Context& context);

}  // namespace torch_ext::blocks
