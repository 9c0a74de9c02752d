// Quantisation in ATen's operators. It gives the kernels' bits.
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/full.h>

#include "kernels/fp8/recipe.h"
#include "ops/quantize/quantize.h"

namespace torch_ext::ops {
namespace {

// One of the last two dimensions becomes [blocks, 128].
Tensor in_blocks(const Tensor& x, int64_t dim) {
  const c10::SymInt blocks = count_blocks(x.sym_size(dim));
  c10::SymDimVector padding(-2 * dim, 0);
  padding.back() = blocks * kScaleBlock - x.sym_size(dim);
  return at::constant_pad_nd_symint(x, padding).unflatten_symint(dim, {blocks, kScaleBlock});
}

Quantized quantize_rows(const Tensor& x, Grain grain) {
  const Tensor blocks = in_blocks(x.to(at::kFloat), -1);
  Tensor largest = blocks.abs().masked_fill(blocks.isnan(), 0).amax(-1);
  if (grain == Grain::Block) largest = in_blocks(largest, -2).amax(-2);
  const auto over_block = [&](const Tensor& of_rows) {
    return spread_over_blocks(in_blocks(of_rows, -2).amax(-2), -2, x.sym_size(-2));
  };
  Tensor is_faint;
  if (grain == Grain::Shared) {
    const Tensor of_block = over_block(largest);
    is_faint = largest.gt(0).logical_and(largest.lt(of_block.mul(fp8::kFaint)));
    largest = largest.where(is_faint, of_block);
  }
  // By a tensor, since CUDA would multiply by the inverse of a number.
  Tensor scales = largest.div(at::full({}, fp8::kLargest, largest.options()))
                      .clamp_min(std::numeric_limits<float>::min());
  if (is_faint.defined()) scales = scales.neg().where(over_block(is_faint), scales);
  const Tensor inverse = spread_over_blocks(scales.reciprocal(), -2, x.sym_size(-2));
  return {blocks.mul(inverse.unsqueeze(-1)).flatten(-2).to(at::kFloat8_e4m3fn), scales.mT()};
}

void fill_operand(const Tensor& x, const Quantized& out) {
  if (!out.values.defined()) return;
  const Quantized made = quantize_rows(x, out.grain);
  out.values.copy_(made.values);
  out.scales.copy_(made.scales);
}

Factors factors_in(const HiddenStep& step) {
  return step.is_gated ? factors_of(step.pre_activations) : Factors{step.pre_activations};
}

}  // namespace

Tensor spread_over_blocks(const Tensor& scale, int64_t dim, const c10::SymInt& size) {
  const c10::SymInt own = scale.sym_size(dim);
  if (is_known_one(own) || TORCH_GUARD_OR_FALSE(own.sym_eq(size))) return scale;
  return scale.repeat_interleave(kScaleBlock, dim).narrow_symint(dim, 0, size);
}

Tensor dequantize(const Tensor& values, const Tensor& scale) {
  return values.to(at::kFloat)
      .mul(spread_over_blocks(spread_over_blocks(scale, -1, values.sym_size(-1)), -2,
                              values.sym_size(-2)));
}

Tensor rounded_to_fp8(const Tensor& x, Grain grain) {
  if (x.dim() == 1) return rounded_to_fp8(x.unsqueeze(0), grain).squeeze(0);
  const Tensor wide = x.to(at::kFloat);
  const Tensor fixed = wide.detach();
  return quantize_rows(fixed, grain).dequantized(x.sym_size(-1)).add(wide.sub(fixed));
}

void quantize_by_formula(const Tensor& x, const Tensor& index, const Layouts& out) {
  Tensor rows = x;
  if (index.defined()) {
    const Tensor is_outside = index.lt(0).logical_or(index.ge(x.size(0)));
    rows = at::constant_pad_nd(x, {0, 0, 0, 1})
               .index_select(0, index.masked_fill(is_outside, x.size(0)));
  }
  fill_operand(rows, out.plain);
  fill_operand(rows.mT(), out.transposed);
  if (out.sums.defined()) out.sums.copy_(in_blocks(rows.to(at::kFloat), -2).sum(-2));
}

void quantize_hidden_by_formula(const HiddenStep& step, const Layouts& out) {
  const Tensor hidden = scored(wide_hidden(step.gating, factors_in(step)), step.scores);
  quantize_by_formula(hidden.to(step.pre_activations.scalar_type()), {}, out);
}

void quantize_hidden_backward_by_formula(const HiddenStep& step, const Tensor& grad,
                                         const HiddenGradients& out) {
  const auto [up, gate] =
      factor_gradients(step.gating, scored(grad.to(at::kFloat), step.scores), factors_in(step));
  const Tensor grads = step.is_gated ? at::cat({gate, up}, 1) : up;
  quantize_by_formula(grads.to(grad.scalar_type()), {}, out.pre_activation_grads);
  if (out.hidden.transposed.values.defined()) quantize_hidden_by_formula(step, out.hidden);
  if (out.score_grads.defined()) {
    out.score_grads.copy_(
        in_blocks(wide_hidden(step.gating, factors_in(step)).mul(grad), -1).sum(-1).t());
  }
}

}  // namespace torch_ext::ops
