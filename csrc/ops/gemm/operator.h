// The arguments and checks of gemm, and the way to call it from C++.
#pragma once

#include "ops/common/scaled_operator.h"

namespace torch_ext::ops {

struct GemmArgs {
  Tensor a;  // [..., M, K]
  Tensor b;  // [..., K, N]
  Scaling scaling;
  OptionalTensor bias;  // [N]
  std::optional<at::ScalarType> out_dtype;
  std::optional<int64_t> split_k;
};

struct Gemm {
  using Args = GemmArgs;
  static constexpr const char* kName = "gemm";

  static Args pack(const Tensor& a, const Tensor& b, const OptionalTensor& c,
                   const OptionalTensor& bias, const OptionalTensor& alpha_tensor,
                   const OptionalTensor& beta_tensor, double alpha, double beta,
                   std::optional<at::ScalarType> out_dtype, std::optional<int64_t> split_k) {
    return {a, b, {c, {alpha_tensor, alpha}, {beta_tensor, beta}}, bias, out_dtype, split_k};
  }

  static Named first(const Args& args) { return {"a", args.a}; }
  static ResultSpec check(const Args& args, std::optional<at::ScalarType> dtype_of_out);
  static void check_memory(const Args& args, const Tensor& out);
};

using GemmOperator = ScaledOperator<Gemm>;

// Through the dispatcher, so with autograd.
Tensor run_gemm(const GemmArgs& args);

}  // namespace torch_ext::ops
