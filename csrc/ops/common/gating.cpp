#include "ops/common/gating.h"

#include <cmath>

namespace torch_ext::ops {
namespace {

// What the activation takes. In fp16 it may have overflowed to -inf.
Tensor activated_factor(const Gating& gating, const Factors& x) {
  Tensor wide = widened(x.gate.defined() ? x.gate : x.up);
  if (x.up.scalar_type() == at::kHalf) wide = wide.clamp_min(-kSaturation);
  return gating.limit ? wide.clamp_max(*gating.limit) : wide;
}

Tensor other_factor(const Gating& gating, const Factors& x) {
  if (!gating.changes_factors()) return x.up;
  const Tensor wide = widened(x.up);
  return (gating.limit ? wide.clamp(-*gating.limit, *gating.limit) : wide).add(gating.up_offset);
}

}  // namespace

void check_gating(const char* op, const Gating& gating, bool is_gated) {
  TORCH_CHECK(gating.limit.value_or(1) > 0, op, ": expected limit to be None or positive, got ",
              gating.limit.value_or(1));
  TORCH_CHECK(std::isfinite(gating.up_offset), op, ": expected up_offset to be finite, got ",
              gating.up_offset);
  TORCH_CHECK(is_gated || !gating.changes_factors(), op, ": expected gate beside ",
              gating.limit ? "limit" : "up_offset", ", got None");
}

// Each entry costs the host a little, so the usual ones are left out.
void save_gating(AutogradContext* context, const Gating& gating) {
  context->saved_data["activation"] = static_cast<int64_t>(gating.activation);
  if (gating.limit) context->saved_data["limit"] = *gating.limit;
  if (gating.up_offset != 0) context->saved_data["up_offset"] = gating.up_offset;
}

Gating saved_gating(AutogradContext* context) {
  return {static_cast<Activation>(context->saved_data["activation"].toInt()),
          saved_number(context, "limit"), saved_number(context, "up_offset").value_or(0)};
}

Factors factors_of(const Tensor& both, bool is_interleaved) {
  if (is_interleaved) return {both.slice(1, 1, {}, 2), both.slice(1, 0, {}, 2)};
  const c10::SymInt inner = both.sym_size(1) / 2;
  return {both.narrow_symint(1, inner, inner), both.narrow_symint(1, 0, inner)};
}

Tensor wide_hidden(const Gating& gating, const Factors& x) {
  const Tensor activated = activate(gating.activation, activated_factor(gating, x));
  return x.gate.defined() ? activated.mul(other_factor(gating, x)) : activated;
}

Factors factor_gradients(const Gating& gating, const Tensor& grad, const Factors& x) {
  const Tensor input = activated_factor(gating, x);
  if (!x.gate.defined()) return {activate_backward(gating.activation, grad, input)};
  Factors grads{grad.mul(activate(gating.activation, input)),
                activate_backward(gating.activation, grad.mul(other_factor(gating, x)), input)};
  if (!gating.limit) return grads;
  return {grads.up.masked_fill(widened(x.up).abs().gt(*gating.limit), 0),
          grads.gate.masked_fill(widened(x.gate).gt(*gating.limit), 0)};
}

}  // namespace torch_ext::ops
