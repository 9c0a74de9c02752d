#include "ops/moe/steps.h"

#include <ATen/ops/empty.h>

#include "ops/edges/operators.h"
#include "ops/moe/formulas.h"
#include "ops/products/grouped_operator.h"

namespace torch_ext::ops {
namespace {

template <class Kernel, class... Arguments>
bool is_served_by(Kernel* kernel, const Arguments&... arguments) {
  const auto is_empty = [](const Tensor& x) { return x.numel() == 0; };
  return kernel != nullptr && !any_tensor(is_empty, arguments...) && kernel(arguments...);
}

}  // namespace

Routing empty_routing(const Tensor& expert_ids, const c10::SymInt& experts) {
  const auto indices = [&](const c10::SymInt& size) {
    return at::empty_symint({size}, expert_ids.options().dtype(at::kInt));
  };
  const c10::SymInt slots = expert_ids.sym_numel();
  return {indices(experts + 1), indices(slots), indices(slots), indices(slots)};
}

Routing MoeSteps::route(const Tensor& expert_ids, int64_t experts) const {
  TORCH_CHECK(experts <= kMaxExperts, "moe: expected up of at most ", kMaxExperts, " experts, got ",
              experts);
  constexpr int64_t kMaxSlots = std::numeric_limits<int32_t>::max();
  TORCH_CHECK(expert_ids.numel() < kMaxSlots, "moe: expected expert_ids of fewer than ", kMaxSlots,
              " entries, got ", expert_ids.numel());
  const Tensor ids = expert_ids.contiguous();
  Routing routing = empty_routing(ids, experts);
  if (experts > 0 && is_served_by(kernels->route, ids, routing)) return routing;
  return sort_slots(ids, experts);
}

void MoeSteps::hidden_forward(const Tensor& input, const Routing& routing, const Tensor& up,
                              const OptionalTensor& up_bias, Activation activation, bool keeps_up,
                              const Tensor& pre_activations, const Tensor& hidden) const {
  if (is_served_by(kernels->hidden_forward, input, routing, up, up_bias, activation, keeps_up,
                   pre_activations, hidden)) {
    return;
  }
  run_grouped_gemm_into(
      {{.a = kTakeRows(input, routing.tokens, 0), .b = up.mT(), .bias = up_bias}, routing.offsets},
      pre_activations);
  const auto [gate_half, up_half] = halves_of(pre_activations);
  hidden.copy_(hidden_of(activation, up_half, gate_half));
}

void scale_hidden(const Tensor& pre_activations, const Tensor& scores, Activation activation,
                  const Tensor& scaled_hidden) {
  const auto [gate, up] = halves_of(pre_activations);
  scaled_hidden.copy_(activate_rounded(activation, gate).mul_(up).mul_(scores.unsqueeze(1)));
}

void MoeSteps::hidden_backward(const Tensor& grad, const Routing& routing, const Tensor& scores,
                               const Tensor& down, Activation activation,
                               const Tensor& pre_activations, const Tensor& pre_activation_grads,
                               const Tensor& scaled_hidden, const Tensor& score_grads) const {
  if (is_served_by(kernels->hidden_backward, grad, routing, scores, down, activation,
                   pre_activations, pre_activation_grads, scaled_hidden, score_grads)) {
    return;
  }
  if (scaled_hidden.defined()) scale_hidden(pre_activations, scores, activation, scaled_hidden);
  const at::ScalarType compute = scores.scalar_type();
  const auto [gate, up] = halves_of(pre_activations);
  const auto [gate_grad, up_grad] = halves_of(pre_activation_grads);
  const Tensor hidden_grad =
      run_grouped_gemm({{.a = kTakeRows(grad, routing.tokens, 0), .b = down}, routing.offsets})
          .to(compute);
  {
    const Tensor activated = activate_rounded(activation, gate);
    score_grads.copy_(activated.mul(up).mul_(hidden_grad).sum(1));
    up_grad.copy_(activated.mul_(hidden_grad.mul_(scores.unsqueeze(1))));
  }
  gate_grad.copy_(activate_backward(activation, hidden_grad.mul_(up), gate.to(compute)));
}

void MoeSteps::weight_gradient(const Tensor& by_place, const Tensor& by_token,
                               const Routing& routing, bool is_peak, const Tensor& out) const {
  if (is_served_by(kernels->weight_gradient, by_place, by_token, routing, is_peak, out)) return;
  run_grouped_gemm_into(
      {{.a = by_place.t(), .b = kTakeRows(by_token, routing.tokens, 0)}, routing.offsets}, out);
}

}  // namespace torch_ext::ops
