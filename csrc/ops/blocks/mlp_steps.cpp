// The private operators of an MLP's passes.
#include <ATen/ops/empty_strided.h>

#include "ops/blocks/own_layers.h"
#include "ops/common/layer_checks.h"
#include "ops/common/steps.h"
#include "ops/products/segments.h"

namespace torch_ext::ops {
namespace {

// Makes sure that the kernels stay within what a caller passed.
void check_hidden(const char* op, Named matrices, const Tensor& weight, int64_t inner_dim) {
  const Tensor& x = matrices.tensor;
  check_operands(op, matrices, {"the weight", weight});
  TORCH_CHECK(
      weight.dim() == 2 && x.dim() == 3 && x.sym_size(0) >= 1 && x.sym_size(0) <= 2 &&
          expect_equal(x.sym_size(2), padded_to_lines(weight.sym_size(inner_dim), x.scalar_type())),
      op, ": expected ", matrices.name, " as _mlp_forward gives them, got shape ", x.sym_sizes());
}

}  // namespace

variable_list MlpHiddenForward::run() const {
  check_layer(kName, input, {"up", up});
  TORCH_CHECK(input.dim() == 2, kName, ": expected a matrix, got shape ", input.sym_sizes());
  check_gating(kName, gating, gate.defined());
  variable_list weights{up};
  if (gate.defined()) {
    check_operands(kName, {"input", input}, {"gate", weights.emplace_back(gate)});
    check_shape(kName, {"gate", gate}, up.sym_sizes());
  }
  for (const Tensor* bias : {&up_bias, &gate_bias}) {
    if (bias->defined()) check_bias(kName, {"bias", *bias}, up.sym_size(0), {"input", input});
  }
  terms.check(kName, input, weights);
  if (terms)
    check_shape(kName, {"a term's input", terms.inputs.back()}, terms.inputs[0].sym_sizes());
  const c10::SymInt rows = input.sym_size(0), inner = up.sym_size(0);
  variable_list results;
  if (input.is_meta()) {
    const c10::SymInt pitch = padded_to_lines(inner, up.scalar_type());
    results = {at::empty_strided_symint({rows, inner}, {pitch, 1}, input.options()),
               empty_pre_activations(std::ssize(weights), rows, inner, input)};
  } else {
    const TwoLayers::Forward pass =
        OwnLayers({.up = up, .gate = gate, .gating = gating, .terms = terms})
            .first_forward(input, {up_bias, gate_bias}, keeps);
    results = {pass.hidden.values, pass.pre_activations};
  }
  if (!keeps) results.pop_back();
  return results;
}

std::tuple<Tensor, Tensor, Tensor> MlpHiddenBackward::run() const {
  check_hidden(kName, {"pre_activations", pre_activations}, down, 1);
  check_layer(kName, grad, {"down.T", down.t()});
  const c10::SymInt tokens = pre_activations.sym_size(1);
  TORCH_CHECK(grad.dim() == 2 && expect_equal(grad.sym_size(0), tokens), kName,
              ": expected grad of ", tokens, " rows, got shape ", grad.sym_sizes());
  check_gating(kName, gating, pre_activations.sym_size(0) == 2);
  if (bias_dtype) check_floating(kName, "bias_dtype", *bias_dtype);
  const bool has_term = term_input.defined() && term_weight.defined();
  const Terms terms = has_term ? Terms{{term_input}, {term_weight}} : Terms{};
  terms.check(kName, grad, down.t());
  if (hidden_grad.defined()) {
    check_operands(kName, {"grad", grad}, {"hidden_grad", hidden_grad});
    check_shape(kName, {"hidden_grad", hidden_grad}, {tokens, down.sym_size(1)});
  }
  return OwnLayers({.down = down,
                    .gating = gating,
                    .terms = terms,
                    .hidden_grad = hidden_grad.defined() ? hidden_grad.contiguous() : Tensor()})
      .step_backward({grad}, pre_activations, wants_hidden, bias_dtype);
}

Tensor MlpInputBackward::run() const {
  for (const Tensor* weight : {&up, &gate}) check_hidden(kName, {"grads", grads}, *weight, 0);
  check_operand_or_float(kName, "dtype", dtype, up);
  Tensor out = at::empty_symint({grads.sym_size(1), up.sym_size(1)}, up.options().dtype(dtype));
  if (out.is_meta()) return out;
  TORCH_CHECK(grads.size(0) == 2 && gate.sizes() == up.sizes(), kName,
              ": expected two grads, and gate like up");
  const Tensor both = grads.slice(-1, 0, up.size(0));
  multiply_segments({{both[0], both[1]}, {up.t(), gate.t()}}, out);
  return out;
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  define_step<MlpHiddenBackward>(
      library,
      c10::str(
          "(Tensor grad, Tensor down, Tensor pre_activations, str activation, bool wants_hidden, "
          "ScalarType? bias_dtype, ",
          kGatingOptions,
          ", Tensor? term_input=None, Tensor? term_weight=None, Tensor? hidden_grad=None) -> "
          "(Tensor, Tensor, Tensor)"));
  define_step<MlpHiddenForward>(
      library,
      c10::str("(Tensor input, Tensor up, Tensor? gate, Tensor? up_bias, Tensor? gate_bias, "
               "str activation, bool keeps, ",
               kGatingOptions, ", ", Terms::kSchema, ") -> Tensor[]"));
  define_step<MlpInputBackward>(
      library, "(Tensor grads, Tensor up, Tensor gate, ScalarType dtype) -> Tensor");
}

}  // namespace torch_ext::ops
