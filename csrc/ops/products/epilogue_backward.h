// The one pass over a result's gradient that gemm's backward takes besides its products.
#pragma once

#include "ops/common/activation.h"
#include "ops/common/scaling.h"

namespace torch_ext::ops {

// With g = grad * activation'(pre_activation), each output is computed if its type is given.
struct EpilogueBackwardArgs {
  static constexpr const char *kName = "_epilogue_backward", *kCaller = "gemm";
  Tensor grad;                    // [..., N]
  OptionalTensor pre_activation;  // Like grad; for an activation.
  Activation activation = Activation::None;
  OptionalTensor c;  // Broadcasts to grad; for beta's gradient.
  Factor beta;
  OptionalDtype product_dtype;  // g, in rows that TMA can address
  OptionalDtype c_dtype;        // beta * g
  OptionalDtype bias_dtype;     // The sum of g's rows
  OptionalDtype beta_dtype;     // The sum of g * c
  bool pads_rows = false;

  static auto fields(auto& x) {
    return std::tie(x.grad, x.pre_activation, x.activation, x.c, x.beta.tensor, x.beta.number,
                    x.product_dtype, x.c_dtype, x.bias_dtype, x.beta_dtype, x.pads_rows);
  }

  std::tuple<Tensor, Tensor, Tensor, Tensor> run() const;
};

struct EpilogueGradients {
  Tensor product, c, bias, beta;
};

// Differentiable when grad mode is on, by taking several passes. It sets pads_rows itself.
EpilogueGradients run_epilogue_backward(EpilogueBackwardArgs args);

// Whether the rows of a dense matrix of this width would be packed before a product.
bool needs_padding(const c10::SymInt& cols, at::ScalarType dtype);

// Fills the outputs. It never sees an empty grad.
void epilogue_backward_cuda(const EpilogueBackwardArgs& args, const EpilogueGradients& out);

}  // namespace torch_ext::ops
