// The thin products of adapters that read the gradients of their layers.
#pragma once

#include "ops/products/gemm_operator.h"

namespace torch_ext::ops {

// It gives each scale * grad.T @ thin if there is a `b_dtype`, and then the sum of all grad @ b if
// it `wants_thin`.
struct ThinGradients {
  static constexpr const char* kName = "_thin_gradients";
  at::TensorList grads;
  // As Adapters packs them.
  Tensor b, thin;
  // For each gradient: where its part of `b` starts, and its adapter's numbers.
  c10::SymIntArrayRef first_rows, first_cols, ranks;
  at::ArrayRef<double> scales;
  OptionalDtype b_dtype;
  bool wants_thin = false;

  static auto fields(auto& x) {
    return std::tie(x.grads, x.b, x.thin, x.first_rows, x.first_cols, x.ranks, x.scales, x.b_dtype,
                    x.wants_thin);
  }

  variable_list run() const;

 private:
  void check() const;
  bool takes_one_pass() const;
  variable_list by_products() const;
};

// Of checked arguments, with aligned gradients.
void thin_gradients_cuda(const ThinGradients& args, const variable_list& results);

}  // namespace torch_ext::ops
