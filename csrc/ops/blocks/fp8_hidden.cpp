#include "ops/blocks/fp8_hidden.h"

#include <ATen/ops/empty.h>

#include "ops/common/layer_checks.h"
#include "ops/products/scaled.h"

namespace torch_ext::ops {

std::tuple<Tensor, Tensor, Tensor> HiddenLayer::run() const {
  TORCH_CHECK(input.values.dim() == 2 && weight.values.dim() == 2, kName,
              ": expected two matrices, got ", input.values.sym_sizes(), " and ",
              weight.values.sym_sizes());
  const c10::SymInt rows = input.values.sym_size(0), cols = weight.values.sym_size(0);
  const c10::SymInt k_blocks = count_blocks(input.values.sym_size(1));
  const int64_t halves = is_gated ? 2 : 1;
  check_shape(kName, {"input_scales", input.scales}, {k_blocks, rows});
  check_shape(kName, {"weight_scales", weight.scales}, {k_blocks, count_blocks(cols)});
  TORCH_CHECK(expect_equal(cols % (halves * kScaleBlock), 0), kName,
              ": expected a weight of whole blocks of rows, got ", weight.values.sym_sizes());
  check_gating(kName, gating, is_gated);
  const ScaledArgs product =
      product_of(input, weight, {.bias = as_optional(bias), .out_dtype = dtype});
  product.check();

  const Tensor& like = input.values;
  Quantized hidden = empty_layouts(like, rows, cols / halves, {Grain::Row}).plain;
  Tensor pre_activations =
      keeps ? at::empty_symint({rows, cols}, like.options().dtype(dtype)) : Tensor();
  bool is_done = like.is_meta();
  if constexpr (kHasCuda) {
    is_done = is_done || (like.is_cuda() && hidden_layer_cuda(*this, hidden, pre_activations));
  }
  if (is_done) return {hidden.values, hidden.scales, pre_activations};
  hidden = {};
  pre_activations.reset();
  pre_activations = run_scaled_gemm(product);
  hidden = quantize_hidden({pre_activations, is_gated, gating});
  return {hidden.values, hidden.scales, keeps ? pre_activations : Tensor()};
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  define_step<HiddenLayer>(
      library,
      c10::str("(Tensor input, Tensor input_scales, Tensor weight, Tensor weight_scales, "
               "Tensor? bias, ScalarType dtype, bool is_gated, str activation, bool keeps, ",
               kGatingOptions, ") -> (Tensor, Tensor, Tensor)"));
}

}  // namespace torch_ext::ops
