// The one pass over a result's gradient that gemm's backward takes besides its products.
#pragma once

#include <torch/library.h>

#include "ops/common/activation.h"
#include "ops/common/scaling.h"

namespace torch_ext::ops {

// With g = grad * activation'(pre_activation), each output is computed if its type is given.
struct EpilogueBackwardArgs {
  Tensor grad;                    // [..., N]
  OptionalTensor pre_activation;  // Like grad; for an activation.
  Activation activation = Activation::None;
  OptionalTensor c;  // Broadcasts to grad; for beta's gradient.
  Factor beta;
  OptionalDtype product_dtype;  // g, in rows that TMA can address
  OptionalDtype c_dtype;        // beta * g
  OptionalDtype bias_dtype;     // The sum of g's rows
  OptionalDtype beta_dtype;     // The sum of g * c
};

struct EpilogueGradients {
  Tensor product, c, bias, beta;
};

// Differentiable when grad mode is on, by taking several passes.
EpilogueGradients run_epilogue_backward(const EpilogueBackwardArgs& args);

// Whether the rows of a dense matrix of this width would be packed before a product.
bool needs_padding(const c10::SymInt& cols, at::ScalarType dtype);

// Registers the function that fills the outputs on one backend. It never sees an empty grad.
using EpilogueBackwardKernel = void (*)(const EpilogueBackwardArgs&, const EpilogueGradients&);
void implement_epilogue_backward(torch::Library& library, c10::DispatchKey backend,
                                 EpilogueBackwardKernel kernel);

}  // namespace torch_ext::ops
