#include "ops/blocks/own_layers.h"

#include <ATen/ops/empty_strided.h>

#include "ops/common/layer_checks.h"
#include "ops/edges/operators.h"
#include "ops/products/grouped_operator.h"
#include "ops/products/segments.h"
#include "ops/reduce/layout.h"

namespace torch_ext::ops {
namespace {

// The kernels read whole vectors.
Tensor with_cleared_padding(const Tensor& matrices, const c10::SymInt& inner) {
  if (!matrices.is_meta() && matrices.sym_size(-1) != inner)
    matrices.slice_symint(-1, inner).zero_();
  return matrices;
}

// Gathering slows a product that is bound by arithmetic by about a tenth. A copy costs less than
// that where each row meets so many columns.
bool gains_from_copy(const Experts& experts, int64_t cols) {
  constexpr int64_t kManyCols = 4096;
  constexpr int64_t kManyRows = 128;
  return cols >= kManyCols && experts.tokens.size(0) >= kManyRows * (experts.offsets.size(0) - 1);
}

void step_forward(const Layer& layer, const Tensor& product, const Factors& x, const Gating& gating,
                  const Tensor& hidden) {
  if constexpr (kHasCuda) {
    if (hidden.is_cuda()) return step_forward_cuda(layer, product, gating, hidden);
  }
  hidden.copy_(wide_hidden(gating, x));
}

void finish_step_backward(const Layer& layer, const Tensor& product, const Gating& gating,
                          const StepGradients& out) {
  if constexpr (kHasCuda) {
    if (out.grads.up.is_cuda()) return step_backward_cuda(layer, product, gating, out);
  }
  const Tensor& scores = layer.experts.scores;
  const Tensor grad = widened(product);
  const Factors grads = factor_gradients(gating, scored(grad, scores), out.pre_activations);
  const auto store = [&](int64_t index, const Tensor& to, const Tensor& values) {
    to.copy_(values);
    if (out.bias_grads.defined()) out.bias_grads[index].copy_(values.sum(0));
  };
  store(0, out.grads.up, grads.up);
  if (grads.gate.defined()) store(1, out.grads.gate, grads.gate);
  if (!out.hidden.defined() && !scores.defined()) return;
  const Tensor hidden = wide_hidden(gating, out.pre_activations);
  if (out.hidden.defined()) out.hidden.copy_(scored(hidden, scores));
  if (scores.defined()) out.score_grads.copy_(hidden.mul(grad).sum(1));
}

}  // namespace

bool Layer::is_left_to_step() const {
  if (is_done) return false;
  if (!experts) return weight.is_cuda();
  // All segments of an operand move alike from one expert to the next.
  if (terms && weight.stride(0) == 0) return false;
  return weight.numel() > 0 &&
         can(weight.device(), terms ? Ability::Fuse : Ability::Multiply, weight.scalar_type());
}

Tensor empty_pre_activations(int64_t count, const c10::SymInt& tokens, const c10::SymInt& inner,
                             const Tensor& like) {
  const c10::SymInt pitch = padded_to_lines(inner, like.scalar_type());
  return with_cleared_padding(
      at::empty_strided_symint({count, tokens, pitch}, {pitch, pitch * count, 1}, like.options()),
      inner);
}

Tensor OwnLayers::empty_between(int64_t count, const c10::SymInt& rows, const Tensor& like) const {
  const c10::SymInt inner = inner_width();
  if (experts) return at::empty_symint({rows, inner * count}, like.options());
  const c10::SymInt pitch = padded_to_lines(inner, like.scalar_type());
  return with_cleared_padding(at::empty_symint({count, rows, pitch}, like.options()), inner);
}

Tensor OwnLayers::unpadded(const Tensor& matrices) const {
  const c10::SymInt inner = inner_width();
  const bool is_whole = TORCH_GUARD_OR_FALSE(matrices.sym_size(-1).sym_eq(inner));
  return is_whole ? matrices : matrices.slice_symint(-1, 0, inner);
}

Tensor OwnLayers::matrix_in(const Tensor& single) const {
  return experts || !single.defined() ? single : unpadded(single)[0];
}

Factors OwnLayers::factors_in(const Tensor& matrices) const {
  if (experts) return factors_of(matrices, is_interleaved);
  const Tensor both = unpadded(matrices);
  return {both[0], both.sym_size(0) > 1 ? both[1] : Tensor()};
}

// Where PyTorch's grouped_mm loops too, it takes the host less time than ours.
Tensor OwnLayers::grouped(const Tensor& a, const Tensor& b, const OptionalTensor& bias,
                          OptionalDtype dtype) const {
  if constexpr (kHasCuda) {
    if (a.is_cuda() && !given(bias) && dtype.value_or(a.scalar_type()) == a.scalar_type() &&
        !can(a.device(), Ability::Multiply, a.scalar_type())) {
      Tensor made = grouped_mm_cuda(a, b, experts.offsets, /*starts_at_0=*/true);
      if (made.defined()) return made;
    }
  }
  return run_grouped_gemm({{.a = a, .b = b, .bias = bias, .out_dtype = dtype}, experts.offsets});
}

Operand OwnLayers::operand_of(const Tensor& rows, const Wanted& /*layouts*/,
                              const c10::SymInt& cols) const {
  if (!experts) return {rows};
  const bool gathers = expert_adapters == nullptr && rows.numel() > 0 &&
                       experts.tokens.numel() > 0 && (up.defined() ? up : down).numel() > 0 &&
                       rows.size(1) * rows.element_size() % kVectorBytes == 0 &&
                       rows.stride(0) <= INT32_MAX &&
                       can(rows.device(), Ability::Fuse, rows.scalar_type()) &&
                       !gains_from_copy(experts, cols.expect_int());
  return {gathers ? with_aligned_rows(rows) : call(TakeRows{rows, experts.tokens, 0}), gathers};
}

std::pair<Tensor, Operand> OwnLayers::to_hidden(const Operand& input, const Factors& bias,
                                                bool keeps) const {
  const int64_t rows = (experts ? experts.tokens : input.values).size(0);
  const int64_t inner = inner_width().expect_int();
  const int64_t pitch = padded_to_lines(inner, up.scalar_type()).expect_int();
  const Layer layer{input,
                    up,
                    gate,
                    joined_bias(bias.up, bias.gate, pitch - inner),
                    experts,
                    is_interleaved,
                    experts ? term_of(0, input.values) : terms};
  const bool is_left = layer.is_left_to_step();
  // As the operator returns them, and as one matrix.
  Tensor pre_activations;
  Tensor product;
  if (experts && !is_left) {
    pre_activations = product = adapted(input.values, up, layer.bias, layer.terms);
  } else if (experts && keeps) {
    pre_activations = product = empty_between(2, rows, up);
  } else if (!experts && (keeps || !is_left)) {
    pre_activations = empty_pre_activations(is_gated() ? 2 : 1, rows, inner, up);
    product = pre_activations.as_strided({rows, inner + (is_gated() ? pitch : 0)},
                                         pre_activations.strides().slice(1));
    const std::array weights{up, gate};
    if (!is_left)
      multiply_segments({input.values, {weights.data(), is_gated() ? 2U : 1U}, layer.bias, terms},
                        product);
  }
  const Tensor hidden = matrix_in(empty_between(1, rows, up));
  if (hidden.numel() > 0) {
    step_forward(layer, product, hidden.is_cuda() ? Factors{} : factors_in(pre_activations), gating,
                 hidden);
  }
  return {pre_activations, {hidden}};
}

Tensor OwnLayers::from_hidden(const Operand& hidden, const GemmArgs& last,
                              const Tensor& like) const {
  if (experts) return adapted(hidden.values, down, last.bias, term_of(1, hidden.values));
  Tensor out = at::empty_symint(layer_shape(like, down), like.options().dtype(last.out_dtype));
  GemmArgs args{.a = hidden.values, .b = down.t(), .bias = last.bias};
  if (given(last.scaling.c)) args.scaling.c = as_rows(last.scaling.c->expand(out.sizes()));
  run_gemm_into(args, as_rows(out));
  return out;
}

std::tuple<Tensor, Tensor, Tensor> OwnLayers::step_backward(const Operand& grad,
                                                            const Tensor& pre_activations,
                                                            bool wants_hidden,
                                                            OptionalDtype bias_dtype) const {
  const c10::SymInt rows = pre_activations.sym_size(-2);
  const int64_t count = experts ? 2 : pre_activations.sym_size(0).guard_int(__FILE__, __LINE__);
  const Tensor grads = empty_between(count, rows, down);
  const Tensor hidden = wants_hidden ? empty_between(1, rows, down) : Tensor();
  Tensor sums;
  if (experts) sums = at::empty_symint({rows}, experts.scores.options());
  if (bias_dtype)
    sums = at::empty_symint({count, down.sym_size(1)}, down.options().dtype(bias_dtype));
  if (down.is_meta()) return {grads, hidden, sums};
  if (grads.numel() == 0) return {grads, hidden, sums.defined() ? sums.zero_() : sums};

  const Layer layer{grad,
                    down.mT(),
                    {},
                    {},
                    experts,
                    false,
                    experts ? term_of_gradient(1) : terms,
                    hidden_grad.defined()};
  Tensor product = hidden_grad;
  if (!layer.is_left_to_step() && !product.defined()) {
    product =
        experts
            ? adapted(grad.values, layer.weight, {}, layer.terms)
            : AdaptedLayer{.input = grad.values, .weight = layer.weight, .terms = terms}.run()[0];
  }
  finish_step_backward(layer, product, gating,
                       {factors_in(with_aligned_rows(pre_activations)), factors_in(grads),
                        matrix_in(hidden), experts ? Tensor() : sums, experts ? sums : Tensor()});
  return {grads, hidden, sums};
}

Gradients OwnLayers::through_hidden(Operand& grad, const Tensor& pre_activations,
                                    const Request& wanted) const {
  // An fp32 residual widens the result.
  grad.values = grad.values.to(down.scalar_type());
  if (!wanted.passes_hidden()) {
    const Tensor hidden = scored(wide_hidden(gating, factors_in(pre_activations)), experts.scores);
    return {.hidden = {hidden.to(down.scalar_type())}};
  }
  ExpertAdapter* adapter = adapter_of(1);
  if (adapter != nullptr) {
    adapter->thin_grad = grouped(grad.values, adapter->b);
    adapter->b_grad =
        grouped(grad.values.t(), scored(adapter->thin, experts.scores).to(down.scalar_type()));
  }
  const bool wants_hidden = wanted.down || wanted.hidden || adapter != nullptr;
  const auto [grads, hidden, sums] =
      experts ? step_backward(grad, pre_activations, wants_hidden, {})
              : call(MlpHiddenBackward{grad.values, down, pre_activations, gating, wants_hidden,
                                       wanted.bias(), terms ? terms.inputs[0] : Tensor(),
                                       terms ? terms.weights[0] : Tensor(), hidden_grad});
  if (adapter != nullptr) adapter->a_grad = grouped(adapter->thin_grad.t(), hidden);
  return {.scores = experts ? sums : Tensor(),
          .pre_activations = {.values = grads, .layouts = {.sums = sums}},
          .hidden = {wants_hidden ? matrix_in(hidden) : Tensor()}};
}

Tensor OwnLayers::to_input(Operand& grads, at::ScalarType dtype) const {
  if (experts) return adapted(grads.values, up.mT(), {}, term_of_gradient(0));
  if (is_gated()) return call(MlpInputBackward{grads.values, up, gate, dtype});
  return run_gemm({.a = matrix_in(grads.values), .b = up, .out_dtype = dtype});
}

Tensor OwnLayers::sum_over_rows(const Operand& x, const Operand& y, at::ScalarType dtype) const {
  if (!experts) return run_gemm({.a = x.values.mT(), .b = y.values, .out_dtype = dtype});
  if constexpr (kHasCuda) {
    if (x.is_gathered || y.is_gathered) return sum_over_gathered_cuda(x, y, experts, dtype);
  }
  return grouped(x.values.t(), y.values, {}, dtype);
}

Factors OwnLayers::first_gradients(const Operand& grads, const Operand& input,
                                   const Request& wanted) const {
  const at::ScalarType dtype = wanted.first().value();
  if (experts) return {weight_gradient(grads, input, wanted.up_by_columns, dtype)};
  // One batched product for both weights.
  const Tensor batch = unpadded(grads.values).slice(0, wanted.up ? 0 : 1, wanted.gate ? 2 : 1);
  const Tensor both = weight_gradient({batch}, input, wanted.up_by_columns, dtype);
  return {wanted.up ? both[0] : Tensor(), wanted.gate ? both[-1] : Tensor()};
}

Factors OwnLayers::bias_gradients(const Operand& grads, at::ScalarType dtype) const {
  if (experts) {
    return {call(SegmentReduce{grads.values, "sum", experts.offsets, {}, 0, {}, {}, dtype})};
  }
  const Tensor& sums = grads.layouts.sums;
  return {sums[0], is_gated() ? sums[1] : Tensor()};
}

}  // namespace torch_ext::ops
