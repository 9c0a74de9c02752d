// The arguments and checks of grouped_gemm, and the way to call it from C++.
#pragma once

#include "ops/products/gemm_operator.h"

namespace torch_ext::ops {

// The groups cut the rows, in [T, K] @ [G, K, N] -> [T, N], or the sum, in
// [M, T] @ [T, N] -> [G, M, N]. The bias is [G, N], and split_k is unused. A row in no group, and
// an empty group, count as a product of 0 without bias.
struct GroupedGemmArgs {
  GemmArgs product;
  Tensor offsets;  // [G + 1]; int32 or int64, with any stride

  bool cuts_rows() const { return product.b.dim() == 3; }
};

struct GroupedGemm {
  using Args = GroupedGemmArgs;
  static constexpr const char* kName = "grouped_gemm";

  static Args pack(const Tensor& a, const Tensor& b, const OptionalTensor& c,
                   const OptionalTensor& bias, const OptionalTensor& alpha_tensor,
                   const OptionalTensor& beta_tensor, double alpha, double beta,
                   OptionalDtype out_dtype, ActivationName activation, const Tensor& offsets) {
    return {{.a = a,
             .b = b,
             .scaling = {c, {alpha_tensor, alpha}, {beta_tensor, beta}},
             .bias = bias,
             .out_dtype = out_dtype,
             .activation = parse_activation(activation, kName)},
            offsets};
  }

  static auto& product(auto& args) { return args.product; }
  static Named first(const Args& args) { return {"a", args.product.a}; }
  static ResultSpec check(const Args& args, OptionalDtype dtype_of_out);
  static ResultSpec check_beyond_operand_types(const Args& args, OptionalDtype dtype_of_out);
  static void check_memory(const Args& args, const Tensor& out);
};

using GroupedGemmOperator = ScaledOperator<GroupedGemm>;

// Calls function(the private operators' arguments, rest...).
template <class Function, class... Rest>
auto call_flat(const GroupedGemmArgs& args, Function function, const Rest&... rest) {
  const GemmArgs& product = args.product;
  const auto& [c, alpha, beta] = product.scaling;
  return function(product.a, product.b, c, product.bias, alpha.tensor, beta.tensor, alpha.number,
                  beta.number, product.out_dtype, name_of(product.activation), args.offsets,
                  rest...);
}

inline bool tracks_gradient(const GroupedGemmArgs& args) { return tracks_gradient(args.product); }
inline bool has_tangent(const GroupedGemmArgs& args) { return has_tangent(args.product); }

// Through the dispatcher, so with autograd.
Tensor run_grouped_gemm(const GroupedGemmArgs& args);

// The operands' gradients go to `a` and `b`, of which those in `args` may be narrower copies.
Tensor run_grouped_gemm_with_gradients_for(const GroupedGemmArgs& args, const Tensor& a,
                                           const Tensor& b);

// A backend for any device: one gemm for each group. It reads the offsets on the host.
void grouped_gemm_by_loop(const GroupedGemmArgs& args, const Tensor& out);

// a @ b by PyTorch's grouped_mm, or undefined if that does not take them. Of checked arguments.
Tensor grouped_mm_cuda(const Tensor& a, const Tensor& b, const Tensor& offsets, bool starts_at_0);

}  // namespace torch_ext::ops
