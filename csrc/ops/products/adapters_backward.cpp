// The backward pass through adapters.
#include <ATen/ops/addcmul.h>
#include <ATen/ops/native_dropout_backward.h>

#include "ops/common/steps.h"
#include "ops/products/adapters.h"
#include "ops/products/thin_gradients.h"

namespace torch_ext::ops {

Adapters::Adapters(std::span<const Adapter> numbers, at::TensorList kept, const SavedInputs& inputs,
                   size_t first)
    : each_(numbers.begin(), numbers.end()),
      a_(kept[0]),
      b_(kept[1]),
      thin_(kept[2]),
      inputs_(&inputs),
      first_(first) {
  for (size_t i = 0; i < each_.size(); ++i) {
    const size_t b = first + 2 * i + 1;
    inputs.is_given(b) ? add(inputs.shape(b)[1], inputs.shape(b)[0]) : add(std::nullopt, 0);
    each_[i].mask = kept[3 + i];
  }
}

Adapter Adapters::for_formula(size_t layer, variable_list& inputs) const {
  Adapter adapter = each_[layer];
  if (!has(layer)) return adapter;
  const size_t a = first_ + 2 * layer, b = a + 1;
  const Tensor scaled = own(b_of(layer), 1, layer, /*is_padded=*/false).to(at::kDouble);
  adapter.a = inputs[a] =
      inputs_->in_place_of(a, own(a_, 0, layer, /*is_padded=*/false).to(inputs_->dtype(a)));
  adapter.b = inputs[b] = inputs_->in_place_of(
      b, scaled.div(adapter.scale == 0 ? 1 : adapter.scale).to(inputs_->dtype(b)));
  adapter.thin = own(thin_, 1, layer, /*is_padded=*/false);
  return adapter;
}

OptionalDtype Adapters::dtype_if_wanted(size_t layer, size_t factor) const {
  return has(layer) ? inputs_->dtype_if_wanted(first_ + 2 * layer + factor) : std::nullopt;
}

bool Adapters::wants(size_t factor) const {
  for (size_t i = 0; i < each_.size(); ++i) {
    if (dtype_if_wanted(i, factor)) return true;
  }
  return false;
}

Tensor Adapters::dropped(const Tensor& input, size_t layer) const {
  const Adapter& x = each_[layer];
  return x.mask.defined() ? at::native_dropout_backward(input, x.mask, 1 / (1 - x.dropout)) : input;
}

void Adapters::through_b(const variable_list& of_layers, bool passes_on, variable_list& grads) {
  variable_list used;
  c10::SmallVector<c10::SymInt, kMostAdapters> first_rows, first_cols, ranks;
  c10::SmallVector<double, kMostAdapters> scales;
  OptionalDtype dtype;
  for (size_t i = 0; i < of_layers.size(); ++i) {
    is_used_.at(i) = has(i) && of_layers[i].defined();
    if (!is_used_.at(i)) continue;
    used.push_back(of_layers[i]);
    first_rows.push_back(rows_[i]);
    first_cols.push_back(cols_[i]);
    ranks.push_back(ranks_[i].value_or(0));
    scales.push_back(each_[i].scale);
    if (const OptionalDtype own = dtype_if_wanted(i, 1)) {
      dtype = c10::promoteTypes(dtype.value_or(*own), *own);
    }
  }
  const bool wants_thin = passes_on || wants_input();
  if (used.empty() || (!dtype && !wants_thin)) return;
  const variable_list found = call(
      ThinGradients{used, b_, thin_, first_rows, first_cols, ranks, scales, dtype, wants_thin});
  for (size_t i = 0, next = 0; dtype && i < of_layers.size(); ++i) {
    if (!is_used_.at(i)) continue;
    if (dtype_if_wanted(i, 1)) grads[first_ + 2 * i + 1] = found[next];
    ++next;
  }
  if (wants_thin) thin_grad_ = found.back();
}

void Adapters::through_a(const Tensor& input, variable_list& grads) const {
  if (!thin_grad_.defined()) return;
  Tensor all;
  for (size_t i = 0; i < each_.size(); ++i) {
    const OptionalDtype dtype = dtype_if_wanted(i, 0);
    if (!dtype || !is_used_.at(i)) continue;
    Tensor& grad = grads[first_ + 2 * i];
    if (drops()) {
      grad = run_gemm({.a = own(thin_grad_, 1, i, /*is_padded=*/false).t(),
                       .b = dropped(as_rows(input), i),
                       .out_dtype = dtype});
      continue;
    }
    if (!all.defined() || all.scalar_type() != dtype) {
      all = run_gemm({.a = thin_grad_.t(), .b = as_rows(input), .out_dtype = dtype});
    }
    grad = own(all, 0, i, /*is_padded=*/false);
  }
}

Terms Adapters::terms_of_gradient() const {
  return thin_grad_.defined() ? Terms{{thin_grad_}, {a_.t()}} : Terms{};
}

Tensor Adapters::input_gradient(const variable_list& of_layers, at::TensorList weights,
                                at::ScalarType dtype) const {
  variable_list used, matrices;
  for (size_t i = 0; i < of_layers.size(); ++i) {
    if (!of_layers[i].defined()) continue;
    used.push_back(of_layers[i]);
    matrices.push_back(weights[i]);
  }
  if (thin_grad_.defined() && !drops()) {
    used.push_back(thin_grad_);
    matrices.push_back(a_);
  }
  Tensor sum = sum_of_layers(used, matrices, dtype);
  for (size_t i = 0; thin_grad_.defined() && drops() && i < each_.size(); ++i) {
    const Adapter& x = each_[i];
    if (!is_used_.at(i)) continue;
    GemmArgs term{.a = own(thin_grad_, 1, i), .b = own(a_, 0, i), .out_dtype = dtype};
    if (x.mask.defined()) {
      sum = at::addcmul(sum, run_gemm(term), x.mask, 1 / (1 - x.dropout));
    } else {
      term.scaling.c = sum;
      sum = run_gemm(term);
    }
  }
  return sum;
}

}  // namespace torch_ext::ops
