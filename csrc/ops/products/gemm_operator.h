// The arguments and checks of gemm, and the way to call it from C++.
#pragma once

#include <ATen/OpMathType.h>

#include "ops/common/scaled_operator.h"

namespace torch_ext::ops {

struct GemmArgs {
  static constexpr const char *kName = "_gemm", *kCaller = "gemm";
  Tensor a;  // [..., M, K]
  Tensor b;  // [..., K, N]
  Scaling scaling;
  OptionalTensor bias;  // [N]
  std::optional<at::ScalarType> out_dtype;
  std::optional<int64_t> split_k;
  Activation activation = Activation::None;
  // For a backend: if defined, it is like the result and is filled too.
  Tensor pre_activation;
  // For the CUDA backend, beside FP8 operands. They have the operands' ranks, and suit
  // gemm::Scales.
  Tensor a_scale, b_scale;
  // b has Grain::Shared.
  bool b_shares = false;
  // For gemm's backends, in place of the pre-activation: it gets a @ b, in the type of the sums.
  Tensor product;

  static auto fields(auto& x) {
    auto& [c, alpha, beta] = x.scaling;
    return std::tie(x.a, x.b, c, x.bias, alpha.tensor, beta.tensor, alpha.number, beta.number,
                    x.out_dtype, x.split_k, x.activation);
  }
  static auto& gemm_of(auto& x) { return x; }

  Named first() const { return {"a", a}; }
  ResultSpec check(OptionalDtype dtype_of_out = {}) const;
  ResultSpec check_beyond_operand_types(OptionalDtype dtype_of_out) const;
  // All of the epilogue but the bias, for a result of this shape.
  ResultSpec check_epilogue(const char* op, c10::SymDimVector shape,
                            OptionalDtype dtype_of_out) const;
  void check_memory(const Tensor& out, const char* op = kCaller) const;
};

using GemmOperator = ScaledOperator<GemmArgs>;

// Through the dispatcher, so with autograd.
inline Tensor run_gemm(const GemmArgs& args) { return call(args); }
void run_gemm_into(const GemmArgs& args, const Tensor& out);

// Each that is defined gets its operand's gradient. The operand is a narrower copy of it.
struct Uncast {
  Tensor a, b;
};

Tensor run_gemm_with_uncast(const GemmArgs& args, const Uncast& uncast);

// The rest serves every operator that holds a GemmArgs, which Op::gemm_of returns.

template <class Op, typename ScaledOperator<Op>::Compute kCompute>
std::tuple<Tensor, Tensor> compute_with_pre_activation(Op args) {
  GemmArgs& product = Op::gemm_of(args);
  TORCH_CHECK(product.activation != Activation::None, Op::kName,
              "_with_pre_activation: expected an activation, got None");
  const Tensor out = ScaledOperator<Op>::allocate_result(args);
  product.pre_activation = at::empty_symint(out.sym_sizes(), out.options());
  if constexpr (kCompute != nullptr) {
    if (out.numel() > 0) kCompute(args, out);
  }
  return {out, product.pre_activation};
}

template <class Op>
std::string name_with_pre_activation() {
  return ScaledOperator<Op>::name("_with_pre_activation");
}

template <class Op>
const auto& operator_with_pre_activation() {
  static const auto op =
      ScaledOperator<Op>::template handle<std::tuple<Tensor, Tensor>>("_with_pre_activation");
  return op;
}

template <class Op>
std::tuple<Tensor, Tensor> run_with_pre_activation(const Op& args) {
  return call(args, operator_with_pre_activation<Op>());
}

// Defines the private operators from their common arguments.
template <class Op>
void define_product(torch::Library& library, const std::string& arguments) {
  const std::string name = name_with_pre_activation<Op>();
  ScaledOperator<Op>::define(library, arguments);
  define_operator(library, c10::str(name, "(", arguments, ") -> (Tensor, Tensor)"));
  implement_packed<Op, compute_with_pre_activation<Op, nullptr>>(library, c10::DispatchKey::Meta,
                                                                 name);
}

template <class Op, typename ScaledOperator<Op>::Compute kCompute,
          typename ScaledOperator<Op>::Make kMake = nullptr>
void implement_product(torch::Library& library, c10::DispatchKey backend) {
  ScaledOperator<Op>::template implement<kCompute, kMake>(library, backend);
  implement_packed<Op, compute_with_pre_activation<Op, kCompute>>(library, backend,
                                                                  name_with_pre_activation<Op>());
}

template <GemmOperator::Compute kCompute>
std::tuple<Tensor, Tensor> compute_with_product(GemmArgs args) {
  TORCH_CHECK(!args.split_k, "_gemm_with_product: expected no split_k, got ",
              args.split_k.value_or(0));
  const Tensor out = GemmOperator::allocate_result(args);
  args.product =
      at::empty(out.sizes(), out.options().dtype(at::toOpMathType(args.a.scalar_type())));
  if (out.numel() > 0) kCompute(args, out);
  return {out, args.product};
}

template <GemmOperator::Compute kCompute>
void implement_gemm(torch::Library& library, c10::DispatchKey backend) {
  implement_packed<GemmArgs, compute_with_product<kCompute>>(library, backend,
                                                             "_gemm_with_product");
  implement_product<GemmArgs, kCompute>(library, backend);
}

}  // namespace torch_ext::ops
