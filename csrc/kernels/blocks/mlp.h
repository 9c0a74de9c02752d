// The products of an MLP that have the activation or its derivative in their epilogue.
#pragma once

#include "kernels/gemm/route.h"

namespace torch_ext::blocks {

// The matrices between the layers, of the product's size and type. Their rows are `pitch` elements
// apart, and are padded to cache lines. Those of the gate are null without one.
struct Hidden {
  Activation activation;
  int64_t pitch;
  void* hidden;
  // The pre-activations.
  void* up;
  void* gate;
  void* up_grad;
  void* gate_grad;
};

// The product is the pre-activation `up`, which is stored unless that is null. Reads `gate`.
void hidden_forward(const gemm::Problem& product, const Hidden& hidden, const gemm::Forced& forced,
                    Context& context);

// The product is the gradient of `hidden`, which is computed again unless that is null.
// `bias_grads` may be absent, and else has a row for `up` and one for `gate`.
void hidden_backward(const gemm::Problem& product, const Hidden& hidden,
                     const MatrixView& bias_grads, const gemm::Forced& forced, Context& context);

// The sum of two products of one size, with the first one's epilogue, in one pass. Returns false,
// having done nothing, if the kernel does not serve them.
bool run_chained(gemm::Problem first, gemm::Problem second, const gemm::Forced& forced,
                 Context& context);

}  // namespace torch_ext::blocks
