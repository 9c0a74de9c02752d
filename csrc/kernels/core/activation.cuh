// The activations on a kernel's numbers.
#pragma once

#include "kernels/core/activations.h"
#include "kernels/core/fragment.cuh"

namespace torch_ext {
namespace activations {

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

TX_DEVICE double normal_distribution(double x) { return erfc(x * -0.7071067811865476) / 2; }

// Half the instructions of erff. The polynomial is a minimax fit to log2 of the tail, which it
// gives within 1.2e-7, and within a relative 6e-5 up to |x| = 5.5; beyond, it keeps falling.
TX_DEVICE float normal_distribution(float x) {
  constexpr float kCoefficients[] = {
      9.1645843e-06f, -3.12101583e-05f, -0.00053372432f, 0.00759691652f,
      -0.0528603755f, -0.459096879f,    -1.15111601f,    -1.0f};
  float log_tail = -5.17718888e-07f;
#pragma unroll
  for (const float coefficient : kCoefficients) log_tail = fma(log_tail, fabsf(x), coefficient);
  const float tail = power_of_two(log_tail);
  return x < 0 ? tail : 1 - tail;
}

template <class X>
struct Arithmetic {
  using Number = X;

  TX_DEVICE static X multiply(X a, X b) { return torch_ext::multiply(a, b); }
  TX_DEVICE static X fma(X a, X b, X c) { return ::fma(a, b, c); }
  TX_DEVICE static X where(bool condition, X a, X b) { return condition ? a : b; }
  TX_DEVICE static X zero_where(bool condition, X x) { return condition ? 0 : x; }
  TX_DEVICE static X at_most(X x, X bound) { return fmin(x, bound); }
  TX_DEVICE static X below_zero(X x) { return -fabs(x); }
  TX_DEVICE static X saturated(X x) {
    return fabs(x) > kSaturation ? copysign(X{kSaturation}, x) : x;
  }
  TX_DEVICE static X power_of_two(X x) { return activations::power_of_two(x); }
  TX_DEVICE static X falling_sigmoid(X x) { return reciprocal(1 + power_of_two(x)); }
  TX_DEVICE static X normal_distribution(X x) { return activations::normal_distribution(x); }
};

// The fp64 functions are long, so a kernel holds one copy of them.
inline __device__ __noinline__ double value_fp64(Activation activation, double x) {
  return visit<double>(activation, [&](auto kind) { return kind.value(x); });
}

inline __device__ __noinline__ double backward_fp64(Activation activation, double grad, double x) {
  return visit<double>(activation, [&](auto kind) { return kind.backward(grad, x); });
}

struct AnyInFp64 {
  Activation activation;

  TX_DEVICE double value(double x) const { return value_fp64(activation, x); }
  TX_DEVICE double backward(double grad, double x) const {
    return backward_fp64(activation, grad, x);
  }
};

template <class X, class Visitor>
TX_DEVICE auto with_kind(Activation activation, Visitor visitor) {
  if constexpr (std::is_same_v<X, double>) {
    return visitor(AnyInFp64{activation});
  } else {
    return visit<X>(activation, visitor);
  }
}

}  // namespace activations

template <class T, int kSize>
TX_DEVICE Fragment<T, kSize> activate(Activation activation, const Fragment<T, kSize>& x) {
  return activations::with_kind<T>(activation, [&](auto kind) {
    return make_fragment<kSize>([&](int i) { return kind.value(x[i]); });
  });
}

// grad times the activation's derivative at x.
template <class T, int kSize>
TX_DEVICE Fragment<T, kSize> activate_backward(Activation activation,
                                               const Fragment<T, kSize>& grad,
                                               const Fragment<T, kSize>& x) {
  return activations::with_kind<T>(activation, [&](auto kind) {
    return make_fragment<kSize>([&](int i) { return kind.backward(grad[i], x[i]); });
  });
}

}  // namespace torch_ext
