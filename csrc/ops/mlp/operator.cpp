// Schemas, checks and autocast of mlp, and its formula.
#include <ATen/OpMathType.h>

#include "ops/common/layer_checks.h"
#include "ops/mlp/mlp.h"
#include "ops/products/gemm_operator.h"

namespace torch_ext::ops {
namespace {

// Calls the operator or a sibling with the same arguments.
template <class Result, class... Flat>
Result call_mlp(const c10::OperatorHandle& op, const MlpArgs& args, MlpArgs (* /*pack*/)(Flat...)) {
  return op.typed<Result(Flat...)>().call(args.input, args.up, args.down, args.gate, args.up_bias,
                                          args.gate_bias, args.down_bias, *name_of(args.activation),
                                          args.residual, precision_name(args.in_fp8));
}

}  // namespace

ResultSpec Mlp::check(const Args& args) {
  const Named input{"input", args.input};
  const Tensor& up = args.up;
  const Tensor& down = args.down;
  check_layer(kName, args.input, {"up", up});
  if (args.in_fp8) check_quantizable(kName, input);
  check_operands(kName, input, {"down", down});
  TORCH_CHECK(down.dim() == 2 && expect_equal(down.sym_size(1), up.sym_size(0)),
              "mlp: expected down of shape [out_features, ", up.sym_size(0), "] for up of shape ",
              up.sym_sizes(), ", got ", down.sym_sizes());
  if (given(args.gate)) {
    const Tensor& gate = *args.gate;
    check_operands(kName, input, {"gate", gate});
    TORCH_CHECK(gate.dim() == 2 && expect_equal(gate.sym_size(0), up.sym_size(0)) &&
                    expect_equal(gate.sym_size(1), up.sym_size(1)),
                "mlp: expected gate of the shape of up, ", up.sym_sizes(), ", got ",
                gate.sym_sizes());
  }
  TORCH_CHECK(given(args.gate) || !given(args.gate_bias),
              "mlp: expected gate beside gate_bias, got None");
  const auto check_if_given = [&](const char* name, const OptionalTensor& bias, const Tensor& of) {
    if (given(bias)) check_bias(kName, {name, *bias}, of.sym_size(0), input);
  };
  check_if_given("up_bias", args.up_bias, up);
  check_if_given("gate_bias", args.gate_bias, up);
  check_if_given("down_bias", args.down_bias, down);
  if (given(args.residual)) check_residual(kName, *args.residual, args.input, down);
  return {layer_shape(args.input, down), args.result_dtype()};
}

Tensor Mlp::call(const Args& args) {
  static const auto op = find_operator(kName);
  return call_mlp<Tensor>(op, args, pack);
}

std::tuple<Tensor, Tensor> run_mlp_forward(const MlpArgs& args) {
  static const auto op = find_operator("_mlp_forward");
  return call_mlp<std::tuple<Tensor, Tensor>>(op, args, Mlp::pack);
}

Tensor Mlp::unfused(const Args& args) {
  if (args.in_fp8) return fp8_mlp_formula(args);
  const bool is_vector = args.input.dim() == 1;
  const Tensor input = is_vector ? args.input.unsqueeze(0) : args.input;
  Tensor hidden = run_gemm({.a = input,
                            .b = (given(args.gate) ? *args.gate : args.up).t(),
                            .bias = given(args.gate) ? args.gate_bias : args.up_bias,
                            .activation = args.activation});
  if (given(args.gate)) {
    hidden = hidden.mul(run_gemm({.a = input, .b = args.up.t(), .bias = args.up_bias}));
  }
  const Tensor result = run_gemm({.a = hidden,
                                  .b = args.down.t(),
                                  .scaling = {.c = args.residual},
                                  .bias = args.down_bias,
                                  .out_dtype = args.result_dtype()});
  return is_vector ? result.select(0, 0) : result;
}

MlpArgs Mlp::autocast(Args& args) {
  const c10::DeviceType device = args.input.device().type();
  for (OptionalTensor* addend : {&args.up_bias, &args.gate_bias, &args.down_bias, &args.residual}) {
    autocast_addend(*addend, device);
  }
  Args differentiated = args;
  autocast_pair(args.input, differentiated.input);
  autocast_pair(args.up, differentiated.up);
  autocast_pair(args.down, differentiated.down);
  if (given(args.gate)) autocast_pair(*args.gate, *differentiated.gate);
  for (OptionalTensor* bias : {&args.up_bias, &args.gate_bias, &args.down_bias}) {
    autocast_bias_for_cublas(*bias, args.input);
  }
  return differentiated;
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  BlockOperator<Mlp>::define(
      library,
      "mlp(Tensor input, Tensor up, Tensor down, *, Tensor? gate=None, Tensor? up_bias=None, "
      "Tensor? gate_bias=None, Tensor? down_bias=None, str activation='silu', "
      "Tensor? residual=None, str? precision=None) -> Tensor",
      {"_mlp_forward(Tensor input, Tensor up, Tensor down, Tensor? gate, Tensor? up_bias, "
       "Tensor? gate_bias, Tensor? down_bias, str activation, Tensor? residual, "
       "str? precision=None) -> "
       "(Tensor, Tensor)",
       "_mlp_hidden_backward(Tensor grad, Tensor down, Tensor pre_activations, str activation, "
       "bool wants_hidden, ScalarType? bias_dtype) -> (Tensor, Tensor, Tensor)",
       "_mlp_input_backward(Tensor grads, Tensor up, Tensor gate, ScalarType dtype) -> Tensor"});
  implement_mlp(library, c10::DispatchKey::Meta, nullptr);
}

}  // namespace torch_ext::ops
