// The arguments and checks of grouped_gemm, and the way to call it from C++.
#pragma once

#include "ops/products/gemm_operator.h"

namespace torch_ext::ops {

// The groups cut the rows, in [T, K] @ [G, K, N] -> [T, N], or the sum, in
// [M, T] @ [T, N] -> [G, M, N]. The bias is [G, N], and split_k is unused. A row in no group, and
// an empty group, count as a product of 0 without bias.
struct GroupedGemmArgs {
  static constexpr const char *kName = "_grouped_gemm", *kCaller = "grouped_gemm";
  GemmArgs product;
  Tensor offsets;  // [G + 1]; int32 or int64, with any stride

  static auto fields(auto& x) {
    auto& [c, alpha, beta] = x.product.scaling;
    return std::tie(x.product.a, x.product.b, c, x.product.bias, alpha.tensor, beta.tensor,
                    alpha.number, beta.number, x.product.out_dtype, x.product.activation,
                    x.offsets);
  }
  static auto& gemm_of(auto& x) { return x.product; }

  bool cuts_rows() const { return product.b.dim() == 3; }
  Named first() const { return product.first(); }
  ResultSpec check(OptionalDtype dtype_of_out = {}) const;
  ResultSpec check_beyond_operand_types(OptionalDtype dtype_of_out) const;
  void check_memory(const Tensor& out) const;
};

// Through the dispatcher, so with autograd.
inline Tensor run_grouped_gemm(const GroupedGemmArgs& args) { return call(args); }
Tensor run_grouped_gemm_with_uncast(const GroupedGemmArgs& args, const Uncast& uncast);

// A backend for any device: one gemm for each group. It reads the offsets on the host.
void grouped_gemm_by_loop(const GroupedGemmArgs& args, const Tensor& out);

// a @ b by PyTorch's grouped_mm, or undefined if that does not take them. Of checked arguments.
Tensor grouped_mm_cuda(const Tensor& a, const Tensor& b, const Tensor& offsets, bool starts_at_0);

}  // namespace torch_ext::ops
