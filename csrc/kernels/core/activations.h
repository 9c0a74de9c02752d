// The activations, each written once: for the kernels' numbers, and for the operators' tensors.
#pragma once

#include <string_view>
#include <tuple>

#include "kernels/core/output.h"

namespace torch_ext::activations {

inline constexpr double kLog2E = 1.4426950408889634;

// What the formulas are made of. activation.cuh has it for float and double.
template <class X>
struct Arithmetic;

template <class X>
struct Relu {
  static constexpr std::string_view kName = "relu";

  TX_DEVICE static X value(const X& x) { return Arithmetic<X>::zero_where(x <= 0, x); }
  TX_DEVICE static X backward(const X& grad, const X& x) {
    return Arithmetic<X>::zero_where(x <= 0, grad);
  }
};

template <class X>
struct Relu2 {
  static constexpr std::string_view kName = "relu2";

  TX_DEVICE static X value(const X& x) {
    const X positive = Relu<X>::value(x);
    return Arithmetic<X>::multiply(positive, positive);
  }
  TX_DEVICE static X backward(const X& grad, const X& x) {
    return Relu<X>::backward(Arithmetic<X>::multiply(grad, x + x), x);
  }
};

// x * gate(x). Kind has gate(x), which is 1 - gate(-x), and slope(x, the gate at x or at -x).
template <class X, class Kind>
struct Gated {  // NOLINT(bugprone-crtp-constructor-accessibility): it has no instance members.
  using A = Arithmetic<X>;

  TX_DEVICE static X value(const X& x) { return A::multiply(x, Kind::gate(x)); }
  TX_DEVICE static X backward(const X& grad, const X& any_x) {
    // A pre-activation that overflowed its 16 bits would give inf * 0.
    const X x = A::saturated(any_x);
    // Near 1 the gate has lost the digits that its slope needs, so both come from its lower tail.
    const X tail = Kind::gate(A::below_zero(x));
    return grad * A::fma(x, Kind::slope(x, tail), A::where(x < 0, tail, -tail + 1));
  }

 protected:
  TX_DEVICE static auto number(double value) { return static_cast<typename A::Number>(value); }
  TX_DEVICE static X sigmoid(const X& x, double factor) {
    return A::falling_sigmoid(A::multiply(x, number(-factor * kLog2E)));
  }
  TX_DEVICE static X sigmoid_slope(const X& gate) { return A::fma(-gate, gate, gate); }
};

template <class X>
struct Silu : Gated<X, Silu<X>> {
  static constexpr std::string_view kName = "silu";

  TX_DEVICE static X gate(const X& x) { return Silu::sigmoid(x, 1); }
  TX_DEVICE static X slope(const X& /*x*/, const X& gate) { return Silu::sigmoid_slope(gate); }
};

template <class X>
struct QuickGelu : Gated<X, QuickGelu<X>> {
  static constexpr std::string_view kName = "quick_gelu";
  static constexpr double kFactor = 1.702;

  TX_DEVICE static X gate(const X& x) { return QuickGelu::sigmoid(x, kFactor); }
  TX_DEVICE static X slope(const X& /*x*/, const X& gate) {
    return QuickGelu::sigmoid_slope(gate) * QuickGelu::number(kFactor);
  }
};

template <class X>
struct Gelu : Gated<X, Gelu<X>> {
  static constexpr std::string_view kName = "gelu";
  static constexpr double kPeak = 0.3989422804014327;  // 1 / sqrt(2 pi)

  TX_DEVICE static X gate(const X& x) { return Arithmetic<X>::normal_distribution(x); }
  TX_DEVICE static X slope(const X& x, const X& /*gate*/) {
    return Gelu::number(kPeak) * Arithmetic<X>::power_of_two(x * x * Gelu::number(-kLog2E / 2));
  }
};

// (1 + tanh(u)) / 2 as sigmoid(2u), which does not cancel for a negative x.
template <class X>
struct GeluTanh : Gated<X, GeluTanh<X>> {
  using A = Arithmetic<X>;
  static constexpr std::string_view kName = "gelu_tanh";
  static constexpr double kLinear = 2 * 0.7978845608028654;  // 2 * sqrt(2 / pi)
  static constexpr double kCubic = kLinear * 0.044715;

  TX_DEVICE static X gate(const X& x) {
    const X factor = A::fma(A::multiply(x, x), GeluTanh::number(-kCubic * kLog2E),
                            GeluTanh::number(-kLinear * kLog2E));
    return A::falling_sigmoid(A::multiply(x, factor));
  }
  TX_DEVICE static X slope(const X& x, const X& gate) {
    const X square = A::at_most(A::multiply(x, x), kSaturation * kSaturation);
    return GeluTanh::sigmoid_slope(gate) *
           A::fma(square, GeluTanh::number(3 * kCubic), GeluTanh::number(kLinear));
  }
};

// An Activation is a place in this list, counted from 1.
template <class X>
using Kinds = std::tuple<Relu<X>, Gelu<X>, GeluTanh<X>, Silu<X>, QuickGelu<X>, Relu2<X>>;
inline constexpr int kCount = std::tuple_size_v<Kinds<float>>;

// `activation` is not None.
template <class X, int kPlace = 1, class Visitor>
TX_DEVICE auto visit(Activation activation, Visitor visitor) {
  if constexpr (kPlace < kCount) {
    if (static_cast<int>(activation) != kPlace) return visit<X, kPlace + 1>(activation, visitor);
  }
  return visitor(std::tuple_element_t<kPlace - 1, Kinds<X>>{});
}

}  // namespace torch_ext::activations
