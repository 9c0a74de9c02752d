#include "ops/common/activation.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/threshold_backward.h>
#include <ATen/ops/where.h>

#include <numbers>

#include "kernels/core/activations.h"

// Each of these can be differentiated again.
template <>
struct torch_ext::activations::Arithmetic<at::Tensor> {
  using X = at::Tensor;
  using Number = double;

  static X multiply(const X& a, const auto& b) { return a * b; }
  static X fma(const X& a, const auto& b, const auto& c) { return a * b + c; }
  static X where(const X& condition, const X& a, const X& b) { return at::where(condition, a, b); }
  static X zero_where(const X& condition, const X& x) { return at::where(condition, 0, x); }
  static X at_most(const X& x, double bound) { return x.clamp_max(bound); }
  // The derivative of abs would be 0 at 0.
  static X below_zero(const X& x) { return at::where(x < 0, x, -x); }
  static X saturated(const X& x) { return x.clamp(-kSaturation, kSaturation); }
  static X power_of_two(const X& x) { return x.exp2(); }
  static X falling_sigmoid(const X& x) { return (x * -std::numbers::ln2).sigmoid(); }
  static X normal_distribution(const X& x) { return (x / -std::numbers::sqrt2).erfc() / 2; }
};

namespace torch_ext::ops {
namespace {

// In the order of Activation.
constexpr auto kNames = std::apply(
    [](auto... kinds) {
      return std::to_array<ActivationName>({std::nullopt, kinds.kName...});
    },
    activations::Kinds<Tensor>());

Activation parse(const char* op, ActivationName name, bool may_be_none) {
  const auto* found = std::ranges::find(kNames, name);
  if (found != kNames.end()) return static_cast<Activation>(found - kNames.begin());
  std::string known = may_be_none ? "None, " : "";
  for (size_t i = 1; i < kNames.size(); ++i) {
    const char* before = i == 1 ? "'" : i + 1 < kNames.size() ? ", '" : " or '";
    known += c10::str(before, kNames.at(i).value_or(""), "'");
  }
  TORCH_CHECK(false, op, ": expected activation to be ", known, ", got '", name.value_or(""), "'");
}

const char* approximation(Activation gelu) { return gelu == Activation::Gelu ? "none" : "tanh"; }

}  // namespace

Activation parse_activation(ActivationName name, const char* op) { return parse(op, name, true); }

Activation parse_activation_of(const char* op, std::string_view name) {
  return parse(op, name, false);
}

ActivationName name_of(Activation activation) { return kNames[static_cast<size_t>(activation)]; }

// Where ATen has a kernel of its own, that is one pass in place of several.
Tensor activate(Activation activation, const Tensor& x) {
  switch (activation) {
    case Activation::None:
      return x;
    case Activation::Relu:
      return x.relu();
    case Activation::Silu:
      return at::silu(x);
    case Activation::Gelu:
    case Activation::GeluTanh:
      // ATen's overflows near the largest number, and gives NaN at infinity.
      return at::where(x.gt(kSaturation), x, at::gelu(x, approximation(activation)));
    default:
      return activations::visit<Tensor>(activation, [&](auto kind) { return kind.value(x); });
  }
}

Tensor activate_backward(Activation activation, const Tensor& grad, const Tensor& any_x) {
  const auto saturated = [&] { return activations::Arithmetic<Tensor>::saturated(any_x); };
  switch (activation) {
    case Activation::None:
      return grad;
    case Activation::Relu:
      return at::threshold_backward(grad, any_x, 0);
    case Activation::Silu: {
      // silu_backward has no derivative of its own.
      const Tensor x = saturated();
      return grad.mul(x.sigmoid()).mul(x.mul(x.neg().sigmoid()).add(1));
    }
    case Activation::Gelu:
    case Activation::GeluTanh:
      return at::gelu_backward(grad, saturated(), approximation(activation));
    default:
      return activations::visit<Tensor>(activation,
                                        [&](auto kind) { return kind.backward(grad, any_x); });
  }
}

}  // namespace torch_ext::ops
