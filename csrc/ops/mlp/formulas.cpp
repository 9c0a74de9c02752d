// mlp in differentiable operators.
#include <ATen/ops/native_dropout.h>

#include "ops/common/dequantized.h"
#include "ops/common/layer_checks.h"
#include "ops/mlp/mlp.h"

namespace torch_ext::ops {
namespace {

// Only the forward pass is rounded.
Tensor fp8_formula(const Mlp& args) {
  const auto layer = [](const Tensor& input, const Tensor& weight, const OptionalTensor& bias) {
    const Tensor product = run_gemm({.a = as_rows(rounded_to_fp8(input, Grain::Row)),
                                     .b = rounded_to_fp8(weight, kWeightGrain).t()});
    return given(bias) ? product.add(*bias) : product;
  };
  const auto first = [&](const Tensor& weight, const OptionalTensor& bias) {
    return layer(args.input, weight, bias).to(args.input.scalar_type());
  };
  const Tensor hidden =
      hidden_of(args.gating, {first(args.up, args.up_bias),
                              given(args.gate) ? first(*args.gate, args.gate_bias) : Tensor()});
  const Tensor result =
      layer(hidden, args.down, args.down_bias).view_symint(layer_shape(args.input, args.down));
  return (given(args.residual) ? result.add(*args.residual) : result).to(args.result_dtype());
}

}  // namespace

Tensor Mlp::unfused() const {
  if (precision == Precision::Fp8) return fp8_formula(*this);
  const bool is_vector = input.dim() == 1;
  const Tensor rows = is_vector ? input.unsqueeze(0) : input;
  const auto layer = [&](const Tensor& weight, const OptionalTensor& bias,
                         Activation activation = {}) {
    return run_gemm({.a = rows, .b = weight.t(), .bias = bias, .activation = activation});
  };
  const auto factors = [&] {
    Adapter of_up = adapters[0], of_gate = adapters[1];
    if (is_joined && of_up.dropout > 0) {
      of_up.mask = of_gate.mask =
          std::get<1>(at::native_dropout(as_rows(rows).detach(), of_up.dropout, true));
    }
    const Tensor gates = given(gate) ? of_gate.added_to(layer(*gate, gate_bias), rows) : Tensor();
    return Factors{of_up.added_to(layer(up, up_bias), rows), gates};
  };
  const Tensor hidden =
      adapters[0] || adapters[1] || gating.changes_factors() ? hidden_of(gating, factors())
      : given(gate) ? layer(*gate, gate_bias, gating.activation).mul(layer(up, up_bias))
                    : layer(up, up_bias, gating.activation);
  const Tensor result = adapters[2].added_to(run_gemm({.a = hidden,
                                                       .b = down.t(),
                                                       .scaling = {.c = residual},
                                                       .bias = down_bias,
                                                       .out_dtype = result_dtype()}),
                                             hidden);
  return is_vector ? result.select(0, 0) : result;
}

Tensor LoraMlp::unfused() const {
  return with_tensors<Mlp>(
             *this, {input, in_memory(up), in_memory(down), in_memory(gate.value_or(Tensor()))})
      .unfused();
}

}  // namespace torch_ext::ops
