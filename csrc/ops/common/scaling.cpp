#include "ops/common/scaling.h"

#include "ops/common/overlap.h"

namespace torch_ext::ops {
namespace {

void check_factor(const char* op, const char* name, const Factor& factor, Named reference) {
  if (!given(factor.tensor)) return;
  const Tensor& tensor = *factor.tensor;
  TORCH_SYM_CHECK(tensor.sym_numel().sym_eq(1), op, ": expected ", name,
                  " to be a number or a one-element tensor, got shape ", tensor.sym_sizes());
  check_floating(op, name, tensor.scalar_type());
  if (!tensor.is_cpu()) check_same_device(op, {name, tensor}, reference);
}

}  // namespace

void check_scaling(const char* op, const Scaling& scaling, c10::SymIntArrayRef shape,
                   Named reference) {
  check_factor(op, "alpha", scaling.alpha, reference);
  check_factor(op, "beta", scaling.beta, reference);
  if (!given(scaling.c)) return;
  check_same_device(op, {"c", *scaling.c}, reference);
  check_floating(op, "c", scaling.c->scalar_type());
  check_broadcasts_to(op, {"c", *scaling.c}, shape);
}

void check_scaling_memory(const char* op, const Scaling& scaling, const Tensor& out) {
  check_no_self_overlap(op, out);
  if (given(scaling.c) && !is_same_view(out, *scaling.c))
    check_no_overlap(op, out, {"c", *scaling.c});
  if (given(scaling.alpha.tensor)) check_no_overlap(op, out, {"alpha", *scaling.alpha.tensor});
  if (given(scaling.beta.tensor)) check_no_overlap(op, out, {"beta", *scaling.beta.tensor});
}

const Tensor& apply_scaling_cpu(const Tensor& accumulated, const Scaling& scaling) {
  const double alpha = scaling.alpha.host_value();
  const double beta = scaling.beta.host_value();
  if (alpha == 0 && !scaling.alpha.always_multiplies()) {
    accumulated.zero_();
  } else if (alpha != 1) {
    accumulated.mul_(alpha);
  }
  if (!given(scaling.c) || (beta == 0 && !scaling.beta.always_multiplies())) return accumulated;
  // Not add_(c, beta), whose vector code rounds unlike its scalar tail.
  return accumulated.add_(beta == 1 ? *scaling.c
                                    : scaling.c->to(accumulated.scalar_type()).mul(beta));
}

}  // namespace torch_ext::ops
