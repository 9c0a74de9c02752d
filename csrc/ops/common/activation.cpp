#include "ops/common/activation.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/threshold_backward.h>
#include <ATen/ops/where.h>

namespace torch_ext::ops {
namespace {

// In the order of Activation.
constexpr std::array<ActivationName, 5> kNames{std::nullopt, "relu", "gelu", "gelu_tanh", "silu"};

const char* approximation(Activation gelu) { return gelu == Activation::Gelu ? "none" : "tanh"; }

}  // namespace

Activation parse_activation(ActivationName name, const char* op) {
  const auto* found = std::ranges::find(kNames, name);
  TORCH_CHECK(found != kNames.end(), op,
              ": expected activation to be None, 'relu', 'gelu', 'gelu_tanh' or 'silu', got '",
              name.value_or(""), "'");
  return static_cast<Activation>(found - kNames.begin());
}

Activation parse_activation_of(const char* op, std::string_view name) {
  TORCH_CHECK(std::ranges::find(kNames, name) != kNames.end(), op,
              ": expected activation to be 'relu', 'gelu', 'gelu_tanh' or 'silu', got '", name,
              "'");
  return parse_activation(name);
}

ActivationName name_of(Activation activation) { return kNames[static_cast<size_t>(activation)]; }

Tensor activate(Activation activation, const Tensor& x) {
  switch (activation) {
    case Activation::None:
      return x;
    case Activation::Relu:
      return x.relu();
    case Activation::Silu:
      return at::silu(x);
    default:
      // ATen's overflows near the largest number, and gives NaN at infinity.
      return at::where(x.gt(kSaturation), x, at::gelu(x, approximation(activation)));
  }
}

Tensor activate_backward(Activation activation, const Tensor& grad, Tensor x) {
  // A pre-activation that overflowed its 16 bits would give inf * 0.
  if (is_smooth(activation)) x = x.clamp(-kSaturation, kSaturation);
  switch (activation) {
    case Activation::None:
      return grad;
    case Activation::Relu:
      return at::threshold_backward(grad, x, 0);
    case Activation::Silu: {
      // silu_backward has no derivative of its own.
      const Tensor gate = x.sigmoid();
      return grad.mul(gate).mul(x.mul(x.neg().sigmoid()).add(1));
    }
    default:
      return at::gelu_backward(grad, x, approximation(activation));
  }
}

Tensor activate_rounded(Activation activation, const Tensor& x) {
  const Tensor wide = x.to(at::toOpMathType(x.scalar_type()));
  return activate(activation, x.scalar_type() == at::kHalf ? wide.clamp_min(-kSaturation) : wide);
}

Tensor hidden_of(Activation activation, const Tensor& up, const Tensor& gate) {
  const Tensor activated = activate_rounded(activation, gate.defined() ? gate : up);
  return (gate.defined() ? activated.mul(up) : activated).to(up.scalar_type());
}

std::pair<Tensor, Tensor> halves_of(const Tensor& pre_activations) {
  const c10::SymInt inner = pre_activations.sym_size(1) / 2;
  return {pre_activations.narrow_symint(1, 0, inner),
          pre_activations.narrow_symint(1, inner, inner)};
}

}  // namespace torch_ext::ops
