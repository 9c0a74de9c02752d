// The parts of moe in differentiable operators.
#include "ops/edges/operators.h"
#include "ops/moe/moe.h"
#include "ops/products/grouped_operator.h"

namespace torch_ext::ops {

Tensor Moe::up_formula(const Routing& routing) const {
  const Tensor rows = call(TakeRows{as_rows(input), routing.tokens, 0});
  return run_grouped_gemm({{.a = rows, .b = up.mT(), .bias = up_bias}, routing.offsets});
}

Tensor Moe::down_formula(const Tensor& pre_activations, const Routing& routing) const {
  return sum_formula(hidden_of(gating, factors_of(pre_activations, interleaved)), routing);
}

Tensor Moe::sum_formula(const Tensor& hidden, const Routing& routing) const {
  const at::ScalarType dtype = down.scalar_type();
  const Tensor outputs =
      run_grouped_gemm({{.a = hidden, .b = down.mT(), .bias = down_bias}, routing.offsets});
  const Tensor weights = own_weights(expert_weights, expert_ids, down.sym_size(0), dtype);
  const Tensor terms = call(TakeRows{outputs, routing.places, 0}).mul(weights.unsqueeze(1));
  c10::SymDimVector shape(expert_ids.sym_sizes());
  shape.push_back(down.sym_size(1));
  return terms.reshape_symint(shape).sum(-2).to(dtype);
}

Tensor Moe::unfused() const {
  if (precision == Precision::Fp8) return fp8_formula();
  const Routing routing = sort_slots(expert_ids, up.sym_size(0));
  return down_formula(up_formula(routing), routing);
}

}  // namespace torch_ext::ops
