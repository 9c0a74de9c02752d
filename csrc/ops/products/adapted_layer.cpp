// One layer with its epilogue and an adapter's term.
#include <ATen/TensorUtils.h>

#include "ops/common/layer_checks.h"
#include "ops/common/steps.h"
#include "ops/products/segments.h"

namespace torch_ext::ops {
namespace {

// Otherwise the layer alone is a batch of products, which has another plan than one matrix.
bool has_rows(const Tensor& x) {
  const int64_t rows = c10::multiply_integers(x.sizes().slice(0, x.dim() - 1));
  return at::detail::computeStride(x.sizes(), x.strides(), at::IntArrayRef{rows, x.size(-1)})
      .has_value();
}

bool is_one_matrix(const AdaptedLayer& args) {
  return has_rows(args.input) &&
         (!given(args.residual) ||
          has_rows(args.residual->expand_symint(layer_shape(args.input, args.weight))));
}

// The layer comes first, so that it has its own bits.
variable_list layer_then_term(const AdaptedLayer& args, at::ScalarType dtype) {
  const bool is_vector = args.input.dim() == 1;
  GemmArgs last{.a = is_vector ? args.input.unsqueeze(0) : args.input,
                .b = args.weight.t(),
                .scaling = {.c = args.residual},
                .bias = args.bias};
  if (args.terms && args.terms.weights[0].numel() > 0) {
    last.out_dtype =
        is_smooth(args.activation) ? at::toOpMathType(args.input.scalar_type()) : dtype;
    last = {.a = args.terms.inputs[0],
            .b = args.terms.weights[0].t(),
            .scaling = {.c = as_rows(run_gemm(last))}};
  }
  last.out_dtype = dtype;
  last.activation = args.activation;
  variable_list results(args.keeps ? 2 : 1);
  if (args.keeps) {
    std::tie(results[0], results[1]) = run_with_pre_activation(last);
  } else {
    results[0] = run_gemm(last);
  }
  for (Tensor& x : results) x = x.view_symint(layer_shape(args.input, args.weight));
  return results;
}

}  // namespace

variable_list AdaptedLayer::run() const {
  const at::ScalarType dtype = out_dtype.value_or(input.scalar_type());
  check_layer(kName, input, {"weight", weight});
  check_operand_or_float(kName, "out_dtype", dtype, input);
  if (given(residual)) check_residual(kName, *residual, input, weight);
  if (given(bias)) check_bias(kName, {"bias", *bias}, weight.sym_size(0), {"input", input});
  TORCH_CHECK(!keeps || activation != Activation::None, kName, ": expected an activation to keep");
  terms.check(kName, input, weight);
  if (input.is_cpu() || (!input.is_meta() && !(terms && is_one_matrix(*this))))
    return layer_then_term(*this, dtype);
  variable_list results(keeps ? 2 : 1);
  for (Tensor& x : results) {
    x = at::empty_symint(layer_shape(input, weight), input.options().dtype(dtype));
  }
  if constexpr (kHasCuda) {
    if (input.is_cuda() && results[0].numel() > 0) adapted_layer_cuda(*this, results);
  }
  return results;
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  define_step<AdaptedLayer>(
      library, c10::str("(Tensor input, Tensor weight, Tensor? residual, Tensor? bias, "
                        "ScalarType? out_dtype, str? activation, bool keeps, ",
                        Terms::kSchema, ") -> Tensor[]"));
}

}  // namespace torch_ext::ops
