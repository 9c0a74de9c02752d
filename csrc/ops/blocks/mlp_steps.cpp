// The private operators of an MLP's backward pass.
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

std::tuple<Tensor, Tensor, Tensor> MlpHiddenBackward::run() const {
  check_hidden(kName, {"pre_activations", pre_activations}, down, 1);
  check_layer(kName, grad, {"down.T", down.t()});
  const c10::SymInt tokens = pre_activations.sym_size(1);
  TORCH_CHECK(grad.dim() == 2 && expect_equal(grad.sym_size(0), tokens), kName,
              ": expected grad of ", tokens, " rows, got shape ", grad.sym_sizes());
  check_gating(kName, gating, pre_activations.sym_size(0) == 2);
  if (bias_dtype) check_floating(kName, "bias_dtype", *bias_dtype);
  return OwnLayers({.down = down, .gating = gating})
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
          kGatingOptions, ") -> (Tensor, Tensor, Tensor)"));
  define_step<MlpInputBackward>(
      library, "(Tensor grads, Tensor up, Tensor gate, ScalarType dtype) -> Tensor");
}

}  // namespace torch_ext::ops
