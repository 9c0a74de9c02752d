#include "ops/blocks/two_layers.h"

#include <ATen/ops/constant_pad_nd.h>

#include "ops/reduce/operators.h"
#include "ops/splitk/operator.h"

namespace torch_ext::ops {

Tensor padded_to_blocks(const Tensor& x, int64_t dim) {
  c10::SymDimVector padding(-2 * dim, 0);
  padding.back() = count_blocks(x.sym_size(dim)) * kScaleBlock - x.sym_size(dim);
  return TORCH_GUARD_OR_FALSE(padding.back().sym_eq(0)) ? x
                                                        : at::constant_pad_nd_symint(x, padding);
}

OptionalTensor padded_to_blocks(const OptionalTensor& x, int64_t dim) {
  return given(x) ? OptionalTensor(padded_to_blocks(*x, dim)) : std::nullopt;
}

Tensor TwoLayers::pre_activations(const Quantized& input, const OptionalTensor& bias) const {
  const at::ScalarType dtype =
      scores.defined() ? dtype_beside_scores(first.scalar_type()) : first.scalar_type();
  return run_scaled_gemm(product_of(input, quantize(first, {kWeightGrain}, {}, below).plain,
                                    {.bias = bias, .out_dtype = dtype}, offsets));
}

Tensor TwoLayers::result(const Tensor& pre_activations, const GemmArgs& epilogue,
                         const Tensor& like) const {
  const Quantized hidden = quantize_hidden({pre_activations, is_gated, activation, scores});
  return run_scaled_gemm(
      product_of(hidden, quantize(down, {kWeightGrain}).plain, epilogue, offsets, like));
}

TwoLayers::Gradients TwoLayers::backward(const Tensor& grad, const Tensor& pre_activations,
                                         const Dtypes& wanted,
                                         c10::function_ref<Quantized()> transposed_input) const {
  if (!wanted.input && !wanted.first && !wanted.down && !wanted.bias && !wanted.scores) return {};
  const auto through = [&](const Quantized& from, const Tensor& weight, const Tensor& rest,
                           at::ScalarType dtype) {
    const Layouts transposed = quantize(weight, {.transposed = kWeightGrain}, {}, rest);
    return run_scaled_gemm(product_of(from, transposed.transposed, {.out_dtype = dtype}, offsets));
  };
  Layouts outer =
      quantize(grad, {Grain::Row, only_if(wanted.down.has_value(), Grain::Row)}, tokens);
  HiddenGradients inner = quantize_hidden_backward(
      {pre_activations, is_gated, activation, scores},
      through(std::exchange(outer.plain, {}), down, {}, pre_activations.scalar_type()),
      {only_if(wanted.input.has_value(), Grain::Row),
       only_if(wanted.first || wanted.bias, Grain::Row), wanted.bias.has_value()},
      only_if(wanted.down.has_value(), kTransposedInputGrain));
  auto& [by_rows, by_cols, sums] = inner.pre_activation_grads;

  Gradients out;
  if (wanted.down) {
    out.down = weight_gradient_of(std::exchange(outer.transposed, {}),
                                  std::exchange(inner.hidden.transposed, {}), is_by_columns(down),
                                  {.out_dtype = wanted.down}, offsets);
  }
  if (wanted.input) out.input = through(std::exchange(by_rows, {}), first, below, *wanted.input);
  if (wanted.first) {
    out.first = weight_gradient_of(by_cols, transposed_input(), is_by_columns(first),
                                   {.out_dtype = wanted.first}, offsets);
  }
  if (wanted.bias) {
    out.bias = offsets.defined() ? kSegmentReduce(sums, "sum", offsets.div(kScaleBlock, "trunc"),
                                                  {}, 0, {}, {}, wanted.bias, false)
                                 : run_splitk_reduce({.partials = sums, .out_dtype = wanted.bias});
  }
  if (wanted.scores) out.scores = run_splitk_reduce({.partials = inner.score_grads});
  return out;
}

}  // namespace torch_ext::ops
