// The activations and their derivatives. Each is x * gate(x), with a gate between 0 and 1.
#pragma once

#include "kernels/core/fragment.cuh"
#include "kernels/core/output.h"

namespace torch_ext {
namespace activations {

inline constexpr double kLog2E = 1.4426950408889634;

// In fp32 these are one instruction each, and good to 2 ulps.
TX_DEVICE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
TX_DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
TX_DEVICE double power_of_two(double x) { return exp2(x); }
TX_DEVICE double reciprocal(double x) { return 1 / x; }

struct Relu {
  template <class T>
  TX_DEVICE static T value(T x) {
    return x <= 0 ? T{0} : x;
  }
  template <class T>
  TX_DEVICE static T backward(T grad, T x) {
    return x <= 0 ? T{0} : grad;
  }
};

// Gate has of(x), which is 1 - of(-x), and slope(x, of(-|x|)).
template <class Gate>
struct Gated {
  template <class T>
  TX_DEVICE static T value(T x) {
    return multiply(x, Gate::of(x));
  }
  template <class T>
  TX_DEVICE static T backward(T grad, T x) {
    // A pre-activation that overflowed its 16 bits would give inf * 0.
    if (fabs(x) > kSaturation) x = copysign(T{kSaturation}, x);
    // Near 1 the gate has lost the digits that its slope needs, so both come from its lower tail.
    const T tail = Gate::of(-fabs(x));
    return grad * fma(x, Gate::slope(x, tail), x < 0 ? tail : 1 - tail);
  }
};

struct SigmoidGate {
  template <class T>
  TX_DEVICE static T of(T x) {
    return reciprocal(1 + power_of_two(multiply(x, T(-kLog2E))));
  }
  template <class T>
  TX_DEVICE static T slope(T, T tail) {
    return tail * (1 - tail);
  }
};

// (1 + tanh(u)) / 2 as sigmoid(2u), which does not cancel for a negative x.
struct TanhGate {
  static constexpr double kLinear = 2 * 0.7978845608028654;  // 2 * sqrt(2 / pi)
  static constexpr double kCubic = kLinear * 0.044715;

  template <class T>
  TX_DEVICE static T of(T x) {
    const T factor = fma(multiply(x, x), T(-kCubic * kLog2E), T(-kLinear * kLog2E));
    return reciprocal(1 + power_of_two(multiply(x, factor)));
  }
  template <class T>
  TX_DEVICE static T slope(T x, T tail) {
    return tail * (1 - tail) * fma(x * x, T(3 * kCubic), T(kLinear));
  }
};

// The normal distribution function.
struct NormalGate {
  TX_DEVICE static double of(double x) { return erfc(x * -0.7071067811865476) / 2; }

  // Half the instructions of erff. The polynomial is a minimax fit to log2 of the tail, which it
  // gives within 1.2e-7, and within a relative 6e-5 up to |x| = 5.5; beyond, it keeps falling.
  TX_DEVICE static float of(float x) {
    constexpr float kCoefficients[] = {
        9.1645843e-06f, -3.12101583e-05f, -0.00053372432f, 0.00759691652f,
        -0.0528603755f, -0.459096879f,    -1.15111601f,    -1.0f};
    float log_tail = -5.17718888e-07f;
#pragma unroll
    for (const float coefficient : kCoefficients) log_tail = fma(log_tail, fabsf(x), coefficient);
    const float tail = power_of_two(log_tail);
    return x < 0 ? tail : 1 - tail;
  }

  template <class T>
  TX_DEVICE static T slope(T x, T) {
    return T(0.3989422804014327) * power_of_two(x * x * T(-kLog2E / 2));  // 1 / sqrt(2 pi)
  }
};

// `activation` is not None.
template <class Visitor>
TX_DEVICE auto visit(Activation activation, Visitor visitor) {
  if (activation == Activation::GeluTanh) return visitor(Gated<TanhGate>{});
  if (activation == Activation::Gelu) return visitor(Gated<NormalGate>{});
  if (activation == Activation::Silu) return visitor(Gated<SigmoidGate>{});
  return visitor(Relu{});
}

// The fp64 functions are long, so a kernel holds one copy of them.
inline __device__ __noinline__ double value_fp64(Activation activation, double x) {
  return visit(activation, [&](auto kind) { return kind.value(x); });
}

inline __device__ __noinline__ double backward_fp64(Activation activation, double grad, double x) {
  return visit(activation, [&](auto kind) { return kind.backward(grad, x); });
}

}  // namespace activations

template <class T, int kSize>
TX_DEVICE Fragment<T, kSize> activate(Activation activation, const Fragment<T, kSize>& x) {
  if constexpr (std::is_same_v<T, double>) {
    return make_fragment<kSize>([&](int i) { return activations::value_fp64(activation, x[i]); });
  } else {
    return activations::visit(activation, [&](auto kind) {
      return make_fragment<kSize>([&](int i) { return kind.value(x[i]); });
    });
  }
}

// grad times the activation's derivative at x.
template <class T, int kSize>
TX_DEVICE Fragment<T, kSize> activate_backward(Activation activation,
                                               const Fragment<T, kSize>& grad,
                                               const Fragment<T, kSize>& x) {
  if constexpr (std::is_same_v<T, double>) {
    return make_fragment<kSize>(
        [&](int i) { return activations::backward_fp64(activation, grad[i], x[i]); });
  } else {
    return activations::visit(activation, [&](auto kind) {
      return make_fragment<kSize>([&](int i) { return kind.backward(grad[i], x[i]); });
    });
  }
}

}  // namespace torch_ext
