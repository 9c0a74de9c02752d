#include "ops/moe/routing.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/hardtanh_backward.h>
#include <ATen/ops/searchsorted.h>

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

variable_list Route::run() const {
  TORCH_CHECK(expert_ids.dim() == 2 && is_index(expert_ids.scalar_type()) && experts >= 0, kName,
              ": expected a matrix of int32 or int64, and a count of experts");
  const auto indices = [&](const c10::SymInt& size) {
    return at::empty_symint({size}, expert_ids.options().dtype(at::kInt));
  };
  const c10::SymInt slots = expert_ids.sym_numel();
  const Routing routing{indices(experts + 1), indices(slots), indices(slots), indices(slots)};
  if (expert_ids.is_meta()) return routing.members();
  // Ids are compared in fp32.
  constexpr int64_t kMaxExperts = int64_t{1} << 24;
  TORCH_CHECK(experts <= kMaxExperts, "moe: expected up of at most ", kMaxExperts, " experts, got ",
              experts);
  constexpr int64_t kMaxSlots = std::numeric_limits<int32_t>::max();
  TORCH_CHECK(slots < kMaxSlots, "moe: expected expert_ids of fewer than ", kMaxSlots,
              " entries, got ", slots);
  if constexpr (kHasCuda) {
    if (expert_ids.is_cuda() && experts > 0 && slots > 0) {
      route_cuda(expert_ids.contiguous(), routing);
      return routing.members();
    }
  }
  return sort_slots(expert_ids, experts).members();
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  define_step<Route>(library, "(Tensor expert_ids, SymInt experts) -> Tensor[]");
}

}  // namespace torch_ext::ops
