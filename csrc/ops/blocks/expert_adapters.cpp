// The steps through the adapters of experts. On Hopper in 16 bits, a term is one more step of the
// grouped product. Elsewhere it is added to that product in memory.
#include "ops/blocks/own_layers.h"
#include "ops/common/steps.h"
#include "ops/products/grouped_operator.h"

namespace torch_ext::ops {

ExpertAdapter* OwnLayers::adapter_of(size_t layer) const {
  const bool is_given = expert_adapters != nullptr && expert_adapters->at(layer).a.defined();
  return is_given ? &expert_adapters->at(layer) : nullptr;
}

Terms OwnLayers::term_of(size_t layer, const Tensor& rows) const {
  ExpertAdapter* adapter = adapter_of(layer);
  if (adapter == nullptr) return {};
  if (!adapter->thin.defined()) adapter->thin = grouped(rows, adapter->a.mT());
  return {{adapter->thin}, {adapter->b}};
}

Terms OwnLayers::term_of_gradient(size_t layer) const {
  const ExpertAdapter* adapter = adapter_of(layer);
  return adapter != nullptr ? Terms{{adapter->thin_grad}, {adapter->a.mT()}} : Terms{};
}

Tensor OwnLayers::adapted(const Tensor& rows, const Tensor& weight, const OptionalTensor& bias,
                          const Terms& term) const {
  if (!term) return grouped(rows, weight.mT(), bias);
  if constexpr (kHasCuda) {
    const Operand input{rows};
    const Layer layer{input, weight, {}, bias, experts, false, term};
    if (rows.numel() > 0 && layer.is_left_to_step()) return adapted_experts_cuda(layer);
  }
  Tensor product = grouped(rows, weight.mT(), bias);
  const Tensor &a = term.inputs[0], b = term.weights[0].mT();
  if (!can(a.device(), Ability::Multiply, a.scalar_type())) return product.add_(grouped(a, b));
  const GroupedGemmArgs args{{.a = a, .b = b, .scaling = {.c = product}}, experts.offsets};
  call_flat(args, ScaledOperator<GroupedGemmArgs>::call_out, product);
  return product;
}

Tensor OwnLayers::experts_again(const Tensor& hidden) const {
  Terms term = term_of(1, hidden);
  for (Tensor& thin : term.inputs) thin = scored(thin, experts.scores).to(thin.scalar_type());
  return adapted(hidden, down, {}, term);
}

void OwnLayers::through_first_adapter(const Tensor& grad, const Tensor& input) const {
  ExpertAdapter* adapter = adapter_of(0);
  if (adapter == nullptr) return;
  adapter->thin_grad = grouped(grad, adapter->b);
  adapter->b_grad = grouped(grad.t(), adapter->thin);
  adapter->a_grad = grouped(adapter->thin_grad.t(), operand_of(as_rows(input), {}, 0).values);
}

}  // namespace torch_ext::ops
