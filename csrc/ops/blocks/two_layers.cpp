// Each temporary goes as early as it can.
#include "ops/blocks/two_layers.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include "ops/blocks/fp8_layers.h"
#include "ops/blocks/own_layers.h"
#include "ops/common/steps.h"
#include "ops/edges/operators.h"

namespace torch_ext::ops {

Tensor Experts::sum_by_token(const Tensor& rows, const Tensor& index, const Tensor& factors,
                             c10::SymIntArrayRef shape, at::ScalarType dtype) const {
  const c10::SymInt count = c10::multiply_integers(shape.slice(0, shape.size() - 1));
  // One launch fewer, where no compiler has to work out the length.
  const bool can_step = count.maybe_as_int() && slots_per_token.maybe_as_int() > 0;
  const Tensor starts =
      can_step ? at::arange(0, count * slots_per_token + 1, slots_per_token, index.options())
               : at::arange(count + 1, index.options()).mul(slots_per_token);
  const EdgeReduce sum{.x = rows,
                       .edges = {index, factors, starts},
                       .count = count,
                       .op = "sum",
                       .out_dtype = dtype};
  return call(sum).view_symint(shape);
}

std::unique_ptr<TwoLayers> TwoLayers::in(Precision precision, Layers layers) {
  if (precision == Precision::Fp8) return fp8_layers(std::move(layers));
  return std::make_unique<OwnLayers>(std::move(layers));
}

TwoLayers::Forward TwoLayers::forward(const Tensor& input, const Factors& bias,
                                      const GemmArgs& last, bool keeps) const {
  Forward out = first_forward(input, bias, keeps);
  out.result = down_forward(std::exchange(out.hidden, {}), last, input);
  return out;
}

TwoLayers::Forward TwoLayers::first_forward(const Tensor& input, const Factors& bias,
                                            bool keeps) const {
  // The experts' input has more rows by place than by token, and so is made again.
  const bool keeps_input = keeps && !experts;
  Forward out{.input = quantized_input != nullptr
                           ? Operand{.layouts = std::exchange(*quantized_input, {})}
                           : operand_of(as_rows(input),
                                        {Grain::Row, only_if(keeps_input, kTransposedInputGrain)},
                                        up.sym_size(-2))};
  std::tie(out.pre_activations, out.hidden) = to_hidden(out.input, bias, keeps);
  out.input = {.layouts = {.transposed = out.input.layouts.transposed}};
  if (!keeps) out.pre_activations.reset();
  return out;
}

Tensor TwoLayers::down_forward(Operand hidden, const GemmArgs& last, const Tensor& input) const {
  Tensor rows = from_hidden(std::exchange(hidden, {}), last, input);
  if (!experts) return rows;
  return experts.sum_by_token(rows, experts.places, experts.weights, input.sym_sizes(),
                              input.scalar_type());
}

Gradients TwoLayers::down_backward(const Tensor& grad, const Tensor& pre_activations,
                                   const Request& wanted) const {
  if (!wanted.passes_hidden() && !wanted.down && !wanted.hidden) return {};
  Operand outer = operand_of(
      as_rows(grad), {Grain::Row, only_if(wanted.down.has_value(), Grain::Row)}, down.sym_size(-1));
  Gradients out = through_hidden(outer, pre_activations, wanted);
  if (wanted.down)
    out.down = weight_gradient(outer, out.hidden, wanted.down_by_columns, *wanted.down);
  if (!wanted.hidden) out.hidden = {};
  return out;
}

void TwoLayers::first_backward(const Operand& input, c10::SymIntArrayRef input_shape,
                               const Request& wanted, Gradients& out) const {
  Operand grads = std::exchange(out.pre_activations, {});
  // First, so that its rows by place are gone before the weights' gradient is allocated.
  if (wanted.input && experts) {
    const at::ScalarType dtype = up.scalar_type();
    out.input = experts.sum_by_token(to_input(grads, dtype), experts.places, {}, input_shape,
                                     *wanted.input);
  } else if (wanted.input) {
    out.input = to_input(grads, *wanted.input).view_symint(input_shape);
  }
  if (wanted.first()) {
    const bool was_kept = !input.values.defined();
    out.first = first_gradients(
        grads,
        was_kept ? input
                 : operand_of(as_rows(input.values), {.transposed = kTransposedInputGrain}, 0),
        wanted);
  }
  if (const OptionalDtype dtype = wanted.bias()) out.bias = bias_gradients(grads, *dtype);
}

Tensor TwoLayers::weight_gradient(const Operand& grad, const Operand& input, bool by_columns,
                                  at::ScalarType dtype) const {
  return by_columns ? sum_over_rows(input, grad, dtype).mT() : sum_over_rows(grad, input, dtype);
}

OptionalTensor TwoLayers::joined_bias(const Tensor& first, const Tensor& second,
                                      const c10::SymInt& gap) const {
  if (!gate.defined() || !(first.defined() || second.defined())) {
    return as_optional(first.defined() ? first : second);
  }
  const auto or_zeros = [&](const Tensor& bias) {
    return bias.defined() ? bias : up.new_zeros_symint({up.sym_size(0)});
  };
  if (TORCH_GUARD_OR_FALSE(gap.sym_eq(0))) return at::cat({or_zeros(first), or_zeros(second)});
  return at::cat({or_zeros(first), up.new_zeros_symint({gap}), or_zeros(second)});
}

}  // namespace torch_ext::ops
