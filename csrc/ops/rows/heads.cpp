#include "ops/rows/heads.h"

#include "kernels/rows/limits.h"
#include "ops/rows/norm.h"
#include "ops/rows/rotary.h"

namespace torch_ext::ops {
namespace {

Tensor gradient_of_heads(const HeadsPass& pass, size_t index) {
  const Heads& heads = pass.heads;
  Tensor grad = widened(pass.inputs[index]);
  if (heads.cos.defined()) grad = call(Rotary{grad, heads.cos, heads.sin, heads.interleaved, true});
  if (!heads.normalises()) return grad;
  NormBackward norm{grad, pass.norm_inputs[index], heads.weights.at(index)};
  norm.options = {heads.eps, heads.offset};
  norm.dtypes = {grad.scalar_type(), grad.scalar_type()};
  const variable_list grads = call(norm);
  if (pass.weight_grads.defined()) pass.weight_grads[static_cast<int64_t>(index)].copy_(grads[1]);
  return grads[0];
}

}  // namespace

void Heads::check(const Tensor& x, size_t index) const {
  TORCH_CHECK(
      weights[0].defined() == weights[1].defined() && cos.defined() == sin.defined(),
      "_projections: expected both or neither of q_weight and k_weight, and of cos and sin");
  if (normalises()) Norm{x, weights.at(index), {}, {}, {eps, offset}}.check();
  if (cos.defined()) Rotary{x, cos, sin}.check();
}

Tensor Heads::unfused(const Tensor& x, size_t index) const {
  Tensor y = widened(x);
  if (normalises()) {
    y = call(Norm{y.transpose(1, 2), weights.at(index), {}, {}, {eps, offset}})[0].transpose(1, 2);
  }
  if (cos.defined()) y = call(Rotary{y, cos, sin, interleaved});
  return y.to(x.scalar_type());
}

void HeadsPass::run() const {
  if constexpr (kHasCuda) {
    const bool fits = !heads.normalises() || heads.size <= rows::kMaxNormalisedHead;
    if (fits && inputs[0].is_cuda() && can(inputs[0].device(), Ability::Run)) {
      return heads_cuda(*this);
    }
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    results[i].copy_(i >= Heads::kChanged ? inputs[i]
                     : is_backward        ? gradient_of_heads(*this, i)
                                          : heads.unfused(inputs[i], i));
  }
}

}  // namespace torch_ext::ops
