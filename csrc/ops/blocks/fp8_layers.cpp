#include "ops/blocks/fp8_layers.h"

#include <ATen/ops/constant_pad_nd.h>

#include "ops/blocks/fp8_hidden.h"
#include "ops/products/scaled.h"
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

namespace {

class Fp8Layers final : public TwoLayers {
 public:
  using TwoLayers::TwoLayers;

 private:
  Operand operand_of(const Tensor& rows, const Wanted& layouts,
                     const c10::SymInt& /*cols*/) const override {
    return {.layouts = quantize(rows, layouts, experts.tokens)};
  }

  std::pair<Tensor, Operand> to_hidden(const Operand& input, const Factors& bias,
                                       bool keeps) const override {
    const at::ScalarType dtype = experts ? dtype_beside_scores(up.scalar_type()) : up.scalar_type();
    const Quantized& rows = input.layouts.plain;
    const OptionalTensor biases = joined_bias(bias.gate, bias.up, 0);
    if (!experts) {
      const Layouts weight = quantized_first(layouts_beside(rows));
      if (kept_weights != nullptr) kept_weights->first = weight.transposed;
      const auto [values, scales, pre_activations] =
          call(HiddenLayer{rows, weight.plain, biases, dtype, is_gated(), gating, keeps});
      return {pre_activations, {.layouts = {{values, scales}}}};
    }
    const Tensor pre_activations =
        multiply(rows, quantized_first({kWeightGrain}).plain, {.bias = biases, .out_dtype = dtype});
    return {pre_activations,
            {.layouts = {quantize_hidden({pre_activations, is_gated(), gating, experts.scores})}}};
  }

  Tensor from_hidden(const Operand& hidden, const GemmArgs& last,
                     const Tensor& like) const override {
    const auto [weight, transposed, sums] = quantize(down, layouts_beside(hidden.layouts.plain));
    if (kept_weights != nullptr) kept_weights->down = transposed;
    if (experts) return multiply(hidden.layouts.plain, weight, last);
    const Tensor result = run_scaled_gemm(product_of(hidden.layouts.plain, weight, last, {}, like));
    return like.dim() == 1 ? result.squeeze(0) : result;
  }

  Gradients through_hidden(Operand& grad, const Tensor& pre_activations,
                           const Request& wanted) const override {
    const bool was_kept = kept_weights != nullptr && kept_weights->down;
    const Tensor hidden_grad = multiply(
        std::exchange(grad.layouts.plain, {}),
        was_kept ? kept_weights->down : quantize(down, {.transposed = kWeightGrain}).transposed,
        {.out_dtype = pre_activations.scalar_type()});
    const auto [grads, hidden, score_grads] = quantize_hidden_backward(
        {pre_activations, is_gated(), gating, experts.scores}, hidden_grad,
        {only_if(wanted.input.has_value(), Grain::Row),
         only_if(wanted.first() || wanted.bias(), Grain::Row), wanted.bias().has_value()},
        only_if(wanted.down.has_value(), kTransposedInputGrain));
    return {.scores = wanted.scores ? run_splitk_reduce({.partials = score_grads}) : Tensor(),
            .pre_activations = {.layouts = grads},
            .hidden = {.layouts = hidden}};
  }

  Tensor to_input(Operand& grads, at::ScalarType dtype) const override {
    const bool was_kept = kept_weights != nullptr && kept_weights->first;
    return multiply(
        std::exchange(grads.layouts.plain, {}),
        was_kept ? kept_weights->first : quantized_first({.transposed = kWeightGrain}).transposed,
        {.out_dtype = dtype});
  }

  Tensor sum_over_rows(const Operand& x, const Operand& y, at::ScalarType dtype) const override {
    return multiply(x.layouts.transposed, y.layouts.transposed, {.out_dtype = dtype});
  }

  Factors first_gradients(const Operand& grads, const Operand& input,
                          const Request& wanted) const override {
    return dealt_out(weight_gradient(grads, input, wanted.up_by_columns, wanted.first().value()));
  }

  Factors bias_gradients(const Operand& grads, at::ScalarType dtype) const override {
    const Tensor& sums = grads.layouts.sums;
    if (!experts) return dealt_out(run_splitk_reduce({.partials = sums, .out_dtype = dtype}));
    return {call(SegmentReduce{
        sums, "sum", experts.offsets.div(kScaleBlock, "trunc"), {}, 0, {}, {}, dtype})};
  }

  Layouts quantized_first(const Wanted& layouts) const {
    return gate.defined() ? quantize_joined({gate, up}, -2, layouts) : quantize(up, layouts);
  }

  // Of a weight in the forward pass.
  Wanted layouts_beside(const Quantized& rows) const {
    return weight_layouts(down.sym_sizes(), rows, kept_weights != nullptr);
  }

  Tensor multiply(const Quantized& a, const Quantized& b, const GemmArgs& epilogue) const {
    return run_scaled_gemm(product_of(a, b, epilogue, experts.offsets));
  }

  Factors dealt_out(const Tensor& joined) const {
    if (!gate.defined()) return {joined};
    const c10::SymInt inner = up.sym_size(0);
    return {joined.narrow_symint(0, inner, inner), joined.narrow_symint(0, 0, inner)};
  }
};

}  // namespace

std::unique_ptr<TwoLayers> fp8_layers(Layers layers) {
  return std::make_unique<Fp8Layers>(std::move(layers));
}

}  // namespace torch_ext::ops
