// What becomes of an MLP's pre-activations.
#pragma once

#include <limits>
#include <optional>

#include "kernels/core/output.h"

namespace torch_ext::blocks {

// activation(up), or activation(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset).
struct Gating {
  Activation activation = Activation::Silu;
  std::optional<double> limit;
  double up_offset = 0;

  constexpr bool changes_factors() const { return limit.has_value() || up_offset != 0; }
};

// The same in the type that a kernel computes in. As a parameter it then takes no register.
template <class X>
struct GatingIn {
  Activation activation{};
  bool changes_factors{};
  X limit{}, up_offset{};

  GatingIn() = default;
  GatingIn(const Gating& gating)  // NOLINT(google-explicit-constructor)
      : activation(gating.activation),
        changes_factors(gating.changes_factors()),
        limit(static_cast<X>(gating.limit.value_or(std::numeric_limits<double>::infinity()))),
        up_offset(static_cast<X>(gating.up_offset)) {}
};

}  // namespace torch_ext::blocks
