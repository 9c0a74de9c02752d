// Schemas, checks, autocast and kernels of mlp.
#include "ops/blocks/fp8_layers.h"
#include "ops/blocks/own_layers.h"
#include "ops/common/dequantized.h"
#include "ops/common/layer_checks.h"
#include "ops/mlp/mlp.h"

namespace torch_ext::ops {

ResultSpec Mlp::check() const {
  const Named first{"input", input};
  check_layer(kName, input, {"up", up});
  if (precision == Precision::Fp8) check_quantizable(kName, first);
  check_operands(kName, first, {"down", down});
  TORCH_CHECK(down.dim() == 2 && expect_equal(down.sym_size(1), up.sym_size(0)),
              "mlp: expected down of shape [out_features, ", up.sym_size(0), "] for up of shape ",
              up.sym_sizes(), ", got ", down.sym_sizes());
  if (given(gate)) {
    check_operands(kName, first, {"gate", *gate});
    TORCH_CHECK(expect_same_shape(gate->sym_sizes(), up.sym_sizes()),
                "mlp: expected gate of the shape of up, ", up.sym_sizes(), ", got ",
                gate->sym_sizes());
  }
  TORCH_CHECK(given(gate) || !given(gate_bias), "mlp: expected gate beside gate_bias, got None");
  check_gating(kName, gating, given(gate));
  const auto check_if_given = [&](const char* name, const OptionalTensor& bias, const Tensor& of) {
    if (given(bias)) check_bias(kName, {name, *bias}, of.sym_size(0), first);
  };
  check_if_given("up_bias", up_bias, up);
  check_if_given("gate_bias", gate_bias, up);
  check_if_given("down_bias", down_bias, down);
  if (given(residual)) check_residual(kName, *residual, input, down);
  adapters[0].check(kName, input, up);
  adapters[1].check(kName, input, gate.value_or(Tensor()));
  TORCH_CHECK(
      !is_joined || (adapters[0] && adapters[1] && adapters[0].dropout == adapters[1].dropout),
      "mlp: expected two adapters with one dropout beside is_joined");
  // down has the hidden values' type and width.
  adapters[2].check(kName, down, down);
  TORCH_CHECK(precision == Precision::Own || !adapter_passes(),
              "mlp: expected no precision beside adapters, got 'fp8'");
  return {layer_shape(input, down), result_dtype()};
}

Mlp Mlp::autocast() {
  for (OptionalTensor* addend : {&up_bias, &gate_bias, &down_bias, &residual}) {
    autocast_addend(*addend, input.device().type());
  }
  for (Adapter& each : adapters) each.autocast();
  Mlp to = *this;
  autocast_pair(input, to.input);
  autocast_pair(up, to.up);
  autocast_pair(down, to.down);
  if (given(gate)) autocast_pair(*gate, *to.gate);
  for (OptionalTensor* bias : {&up_bias, &gate_bias, &down_bias})
    autocast_bias_for_cublas(*bias, input);
  return to;
}

Mlp Mlp::padded() const {
  Mlp whole = *this;
  whole.up = padded_to_blocks(up, -2);
  whole.gate = padded_to_blocks(gate, -2);
  whole.down = padded_to_blocks(down, -1);
  whole.up_bias = padded_to_blocks(up_bias, -1);
  whole.gate_bias = padded_to_blocks(gate_bias, -1);
  return whole;
}

std::unique_ptr<TwoLayers> Mlp::layers(Terms terms, Tensor hidden_grad) const {
  return TwoLayers::in(precision, {.up = up,
                                   .gate = gate.value_or(Tensor()),
                                   .down = down,
                                   .gating = gating,
                                   .terms = std::move(terms),
                                   .hidden_grad = std::move(hidden_grad),
                                   .quantized_input = quantized_input,
                                   .kept_weights = kept_weights});
}

MlpAdapters Mlp::adapter_passes() const {
  return {Adapters({adapters.data(), given(gate) ? 2U : 1U}), Adapters({&adapters[2], 1})};
}

TwoLayers::Forward Mlp::first_half(MlpAdapters& passes, bool keeps, Hidden& between) const {
  if (!passes) {
    TwoLayers::Forward pass = layers()->first_forward(input, biases(), keeps);
    between.values = std::exchange(pass.hidden, {});
    return pass;
  }
  const Tensor rows = as_rows(input);
  passes.first.forward(rows, is_joined ? Draw::Once : Draw::LastFirst);
  const variable_list found =
      call(MlpHiddenForward{rows, in_memory(up), in_memory(gate.value_or(Tensor())), up_bias,
                            gate_bias, gating, keeps, passes.first.terms(/*share=*/true)});
  passes.down.forward(found[0]);
  between = {{found[0]}, passes.down.terms()};
  return {.pre_activations = keeps ? found[1] : Tensor()};
}

Tensor Mlp::second_half(Hidden between) const {
  if (!adapter_passes())
    return layers()->down_forward(std::move(between.values), last_epilogue(), input);
  const c10::SymDimVector shape = layer_shape(input, down);
  AdaptedLayer layer{.input = between.values.values,
                     .weight = in_memory(down),
                     .bias = down_bias,
                     .out_dtype = result_dtype(),
                     .terms = between.terms};
  if (given(residual)) layer.residual = as_rows(residual->expand_symint(shape));
  return call(layer)[0].view_symint(shape);
}

Tensor Mlp::run() const {
  const auto [shape, dtype] = check();
  if (input.is_meta()) return at::empty_symint(shape, input.options().dtype(dtype));
  if (MlpAdapters passes = adapter_passes()) {
    Hidden between;
    first_half(passes, /*keeps=*/false, between);
    return second_half(std::move(between));
  }
  return (precision == Precision::Fp8 ? padded().forward(false) : forward(false)).result;
}

std::tuple<Tensor, Tensor> MlpForward::run() const {
  TORCH_CHECK(precision == Precision::Own, kName, ": expected precision to be None");
  const auto [shape, dtype] = check();
  if (input.is_meta()) {
    const c10::SymInt tokens = c10::multiply_integers(shape.begin(), shape.end() - 1);
    return {at::empty_symint(shape, input.options().dtype(dtype)),
            empty_pre_activations(given(gate) ? 2 : 1, tokens, up.sym_size(0), input)};
  }
  const TwoLayers::Forward pass = forward(true);
  return {pass.result, pass.pre_activations};
}

std::string Mlp::keywords() {
  return c10::str(
      "Tensor? gate=None, Tensor? up_bias=None, Tensor? gate_bias=None, Tensor? down_bias=None, "
      "str activation='silu', Tensor? residual=None, str? precision=None, ",
      kGatingOptions);
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  const std::string positional = Mlp::kPositional, keywords = Mlp::keywords();
  BlockOperator<Mlp>::define(library, positional, keywords);
  BlockOperator<LoraMlp>::define(library, positional,
                                 keywords + ", " + adapters_schema() + ", bool is_joined=False");
  define_step<MlpForward>(library, "(" + positional + ", " + keywords + ") -> (Tensor, Tensor)");
}

}  // namespace torch_ext::ops
