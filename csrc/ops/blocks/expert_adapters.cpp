// The steps through the adapters of experts. Their terms are added to products in memory, since the
// grouped kernels take no segments.
#include "ops/blocks/own_layers.h"
#include "ops/common/steps.h"
#include "ops/products/grouped_operator.h"

namespace torch_ext::ops {

ExpertAdapter* OwnLayers::adapter_of(size_t layer) const {
  const bool is_given = expert_adapters != nullptr && expert_adapters->at(layer).a.defined();
  return is_given ? &expert_adapters->at(layer) : nullptr;
}

void OwnLayers::add_grouped(const Tensor& product, const Tensor& a, const Tensor& b) const {
  if (!can(a.device(), Ability::Multiply, a.scalar_type())) {
    product.add_(grouped(a, b));
    return;
  }
  const GroupedGemmArgs args{{.a = a, .b = b, .scaling = {.c = product}}, experts.offsets};
  call_flat(args, ScaledOperator<GroupedGemmArgs>::call_out, product);
}

Tensor OwnLayers::adapted_forward(size_t layer, const Tensor& rows,
                                  const OptionalTensor& bias) const {
  Tensor product = grouped(rows, (layer == 0 ? up : down).mT(), bias);
  if (ExpertAdapter* adapter = adapter_of(layer)) {
    adapter->thin = grouped(rows, adapter->a.mT());
    add_grouped(product, adapter->thin, adapter->b.mT());
  }
  return product;
}

Tensor OwnLayers::experts_again(const Tensor& hidden) const {
  Tensor product = run_grouped_gemm({{.a = hidden, .b = down.mT()}, experts.offsets});
  if (const ExpertAdapter* adapter = adapter_of(1))
    add_grouped(product, adapter->thin, adapter->b.mT());
  return product;
}

Tensor OwnLayers::adapted_backward(size_t layer, const Tensor& grad) const {
  Tensor product = grouped(grad, layer == 0 ? up : down);
  if (const ExpertAdapter* adapter = adapter_of(layer))
    add_grouped(product, adapter->thin_grad, adapter->a);
  return product;
}

void OwnLayers::through_first_adapter(const Tensor& grad, const Tensor& input) const {
  ExpertAdapter* adapter = adapter_of(0);
  if (adapter == nullptr) return;
  adapter->thin_grad = grouped(grad, adapter->b);
  adapter->b_grad = grouped(grad.t(), adapter->thin);
  adapter->a_grad = grouped(adapter->thin_grad.t(), operand_of(as_rows(input), {}, 0).values);
}

}  // namespace torch_ext::ops
