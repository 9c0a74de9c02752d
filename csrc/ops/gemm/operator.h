// The arguments and checks of gemm, and the way to call it from C++.
#pragma once

#include "ops/common/scaled_operator.h"
#include "ops/gemm/activation.h"

namespace torch_ext::ops {

struct GemmArgs {
  Tensor a;  // [..., M, K]
  Tensor b;  // [..., K, N]
  Scaling scaling;
  OptionalTensor bias;  // [N]
  std::optional<at::ScalarType> out_dtype;
  std::optional<int64_t> split_k;
  Activation activation = Activation::None;
  // For a backend: if defined, it is like the result and is filled too.
  Tensor pre_activation;
};

struct Gemm {
  using Args = GemmArgs;
  static constexpr const char* kName = "gemm";

  static Args pack(const Tensor& a, const Tensor& b, const OptionalTensor& c,
                   const OptionalTensor& bias, const OptionalTensor& alpha_tensor,
                   const OptionalTensor& beta_tensor, double alpha, double beta,
                   std::optional<at::ScalarType> out_dtype, std::optional<int64_t> split_k,
                   ActivationName activation) {
    return {a,
            b,
            {c, {alpha_tensor, alpha}, {beta_tensor, beta}},
            bias,
            out_dtype,
            split_k,
            parse_activation(activation)};
  }

  static Named first(const Args& args) { return {"a", args.a}; }
  static ResultSpec check(const Args& args, std::optional<at::ScalarType> dtype_of_out);
  static void check_memory(const Args& args, const Tensor& out);
};

using GemmOperator = ScaledOperator<Gemm>;

// Calls function(the private operators' arguments, rest...).
template <class Function, class... Rest>
auto call_flat(const GemmArgs& args, Function function, const Rest&... rest) {
  const auto& [c, alpha, beta] = args.scaling;
  return function(args.a, args.b, c, args.bias, alpha.tensor, beta.tensor, alpha.number,
                  beta.number, args.out_dtype, args.split_k, name_of(args.activation), rest...);
}

// Through the dispatcher, so with autograd.
Tensor run_gemm(const GemmArgs& args);
std::tuple<Tensor, Tensor> run_gemm_with_pre_activation(const GemmArgs& args);
void run_gemm_into(const GemmArgs& args, const Tensor& out);

// The operands' gradients go to `a` and `b`, of which those in `args` may be narrower copies.
Tensor run_gemm_with_gradients_for(const GemmArgs& args, const Tensor& a, const Tensor& b);

inline bool tracks_gradient(const GemmArgs& args) {
  return call_flat(args, [](const auto&... flat) { return tracks_gradient(flat...); });
}

inline bool has_tangent(const GemmArgs& args) {
  return call_flat(args, [](const auto&... flat) { return has_tangent(flat...); });
}

template <GemmOperator::Compute kCompute>
std::tuple<Tensor, Tensor> compute_with_pre_activation(GemmArgs args) {
  TORCH_CHECK(args.activation != Activation::None,
              "_gemm_with_pre_activation: expected an activation, got None");
  const Tensor out = GemmOperator::allocate_result(args);
  args.pre_activation = at::empty_symint(out.sym_sizes(), out.options());
  if constexpr (kCompute != nullptr) {
    if (out.numel() > 0) kCompute(args, out);
  }
  return {out, args.pre_activation};
}

template <GemmOperator::Compute kCompute>
void implement_gemm(torch::Library& library, c10::DispatchKey backend) {
  GemmOperator::implement<kCompute>(library, backend);
  GemmOperator::wrap<compute_with_pre_activation<kCompute>>(library, backend,
                                                            "_gemm_with_pre_activation");
}

}  // namespace torch_ext::ops
