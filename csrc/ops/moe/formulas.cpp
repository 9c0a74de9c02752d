#include "ops/moe/formulas.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/hardtanh_backward.h>
#include <ATen/ops/searchsorted.h>

#include "ops/edges/operators.h"
#include "ops/moe/moe.h"
#include "ops/products/grouped_operator.h"

namespace torch_ext::ops {

Routing sort_slots(const Tensor& expert_ids, const c10::SymInt& experts) {
  const Tensor ids = expert_ids.flatten();
  const Tensor keys = ids.masked_fill(ids.lt(0), experts).clamp_max(experts).to(at::kInt);
  const auto [sorted, order] = keys.sort(/*stable=*/true, 0, false);
  const Tensor slots = order.to(at::kInt);
  return {at::searchsorted(sorted, at::arange(experts + 1, keys.options()), /*out_int32=*/true),
          slots, slots.div(expert_ids.sym_size(-1), "trunc"), slots.argsort().to(at::kInt)};
}

Tensor own_weights(const Tensor& expert_weights, const Tensor& expert_ids,
                   const c10::SymInt& experts, at::ScalarType dtype) {
  // where(-1 < id < experts, weight, 0), in one launch and not five.
  return at::hardtanh_backward(expert_weights.to(at::toOpMathType(dtype)), expert_ids, -1, experts)
      .flatten();
}

Tensor moe_up_formula(const Tensor& input, const Routing& routing, const Tensor& up,
                      const OptionalTensor& up_bias) {
  const Tensor rows = kTakeRows(as_rows(input), routing.tokens, 0);
  return run_grouped_gemm({{.a = rows, .b = up.mT(), .bias = up_bias}, routing.offsets});
}

Tensor moe_down_formula(const Tensor& pre_activations, const Routing& routing,
                        const Tensor& expert_ids, const Tensor& expert_weights, const Tensor& down,
                        const OptionalTensor& down_bias, Activation activation) {
  const auto [gate, up] = halves_of(pre_activations);
  return moe_sum_formula(hidden_of(activation, up, gate), routing, expert_ids, expert_weights, down,
                         down_bias);
}

Tensor moe_sum_formula(const Tensor& hidden, const Routing& routing, const Tensor& expert_ids,
                       const Tensor& expert_weights, const Tensor& down,
                       const OptionalTensor& down_bias) {
  const at::ScalarType dtype = down.scalar_type();
  const Tensor outputs =
      run_grouped_gemm({{.a = hidden, .b = down.mT(), .bias = down_bias}, routing.offsets});
  const Tensor weights = own_weights(expert_weights, expert_ids, down.sym_size(0), dtype);
  const Tensor terms = kTakeRows(outputs, routing.places, 0).mul(weights.unsqueeze(1));
  c10::SymDimVector shape(expert_ids.sym_sizes());
  shape.push_back(down.sym_size(1));
  return terms.reshape_symint(shape).sum(-2).to(dtype);
}

Tensor Moe::unfused(const Args& args) {
  if (args.in_fp8) return fp8_moe_formula(args);
  const Routing routing = sort_slots(args.expert_ids, args.up.sym_size(0));
  return moe_down_formula(moe_up_formula(args.input, routing, args.up, args.up_bias), routing,
                          args.expert_ids, args.expert_weights, args.down, args.down_bias,
                          args.activation);
}

}  // namespace torch_ext::ops
