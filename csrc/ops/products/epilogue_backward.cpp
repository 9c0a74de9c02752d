#include "ops/products/epilogue_backward.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include "ops/common/arguments.h"
#include "ops/splitk/operator.h"

namespace torch_ext::ops {
namespace {

constexpr const char* kPassName = EpilogueBackwardArgs::kName;

EpilogueGradients by_formulas(const EpilogueBackwardArgs& args) {
  Tensor grad = args.grad;
  if (args.activation != Activation::None) {
    const at::ScalarType compute = at::toOpMathType(grad.scalar_type());
    grad = activate_backward(args.activation, grad.to(compute),
                             args.pre_activation.value_or(Tensor()).to(compute));
  }
  EpilogueGradients out;
  if (args.product_dtype) out.product = grad.to(*args.product_dtype);
  if (args.c_dtype) out.c = scaled_sum_to(grad, args.beta, grad.sym_sizes(), *args.c_dtype);
  if (args.bias_dtype) out.bias = scaled_sum_to(grad, {}, {grad.sym_size(-1)}, *args.bias_dtype);
  if (args.beta_dtype)
    out.beta = sum_of_products(grad, args.c.value_or(Tensor())).to(*args.beta_dtype);
  return out;
}

void fill_gradients(const EpilogueBackwardArgs& args, const EpilogueGradients& out) {
  if constexpr (kHasCuda) {
    if (args.grad.is_cuda() && args.grad.numel() > 0) return epilogue_backward_cuda(args, out);
  }
  const EpilogueGradients values = by_formulas(args);
  using Out = EpilogueGradients;
  for (const auto output : {&Out::product, &Out::c, &Out::bias, &Out::beta}) {
    if ((out.*output).defined()) (out.*output).copy_(values.*output);
  }
}

void check_pass(const EpilogueBackwardArgs& args) {
  const Named grad{"grad", args.grad};
  check_floating(kPassName, grad.name, grad.tensor.scalar_type());
  check_dim(kPassName, -1, grad);
  TORCH_CHECK(given(args.pre_activation) == (args.activation != Activation::None) &&
                  given(args.c) == args.beta_dtype.has_value(),
              kPassName, ": expected pre_activation with an activation, and c with beta_dtype");
  if (given(args.pre_activation)) {
    const Named pre_activation{"pre_activation", *args.pre_activation};
    check_same_device(kPassName, pre_activation, grad);
    check_same_dtype(kPassName, pre_activation, grad);
    check_broadcasts_to(kPassName, pre_activation, grad.tensor.sym_sizes());
  }
  check_scaling(kPassName, {.c = args.c, .beta = args.beta}, grad.tensor.sym_sizes(), grad);
  for (const auto dtype : {args.product_dtype, args.c_dtype, args.bias_dtype, args.beta_dtype}) {
    if (dtype) check_floating(kPassName, "each output", *dtype);
  }
}

// Both products read this gradient, so padding it here spares two packed copies.
Tensor empty_with_aligned_rows(c10::SymIntArrayRef shape, const at::TensorOptions& options) {
  const at::ScalarType dtype = options.dtype().toScalarType();
  if (!needs_padding(shape.back(), dtype)) return at::empty_symint(shape, options);
  c10::SymDimVector strides(shape.size(), 1);
  c10::SymInt stride =
      packed_row_elements(shape.back().expect_int(), static_cast<int>(c10::elementSize(dtype)));
  for (int64_t d = std::ssize(shape) - 2; d >= 0; --d) {
    strides[d] = stride;
    stride *= shape[d];
  }
  return at::empty_strided_symint(shape, strides, options);
}

}  // namespace

std::tuple<Tensor, Tensor, Tensor, Tensor> EpilogueBackwardArgs::run() const {
  check_pass(*this);
  const auto typed = [&](at::ScalarType dtype) { return grad.options().dtype(dtype); };
  EpilogueGradients out;
  if (product_dtype) {
    out.product = pads_rows ? empty_with_aligned_rows(grad.sym_sizes(), typed(*product_dtype))
                            : at::empty_symint(grad.sym_sizes(), typed(*product_dtype));
  }
  if (c_dtype) out.c = at::empty_symint(grad.sym_sizes(), typed(*c_dtype));
  if (bias_dtype) out.bias = at::empty_symint({grad.sym_size(-1)}, typed(*bias_dtype));
  if (beta_dtype) out.beta = at::empty({}, typed(*beta_dtype));
  if (!grad.is_meta()) fill_gradients(*this, out);
  return {out.product, out.c, out.bias, out.beta};
}

bool needs_padding(const c10::SymInt& cols, at::ScalarType dtype) {
  const std::optional<int64_t> known = cols.maybe_as_int();
  return known && *known > 1 && *known * c10::elementSize(dtype) % kVectorBytes != 0;
}

EpilogueGradients run_epilogue_backward(EpilogueBackwardArgs args) {
  if (!args.product_dtype && !args.c_dtype && !args.bias_dtype && !args.beta_dtype) return {};
  // is_grads_batched cannot batch an operator that leaves some results out.
  const bool is_batched = args.grad.key_set().has(c10::DispatchKey::Batched);
  if (c10::GradMode::is_enabled() || has_tangent(args.grad) || is_batched) return by_formulas(args);
  // Decided here: a graph that is traced for any width must get the same strides at each.
  args.pads_rows = args.product_dtype && needs_padding(args.grad.sym_size(-1), *args.product_dtype);
  const auto [product, c, bias, beta] = call(args);
  return {product, c, bias, beta};
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  define_operator(
      library,
      "_epilogue_backward(Tensor grad, Tensor? pre_activation, str? activation, Tensor? c, "
      "Tensor? beta_tensor, float beta, ScalarType? product_dtype, ScalarType? c_dtype, "
      "ScalarType? bias_dtype, ScalarType? beta_dtype, bool pads_rows=True) -> "
      "(Tensor, Tensor, Tensor, Tensor)");
  implement_on_every_device<EpilogueBackwardArgs>(library);
}

}  // namespace torch_ext::ops
