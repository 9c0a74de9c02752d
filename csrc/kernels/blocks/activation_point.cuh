// An activation's value and derivative at one point, for matrices of type T. An epilogue is bound
// by its count of instructions, so for 16 bits they share their work, and skip what only fp32
// needs.
#pragma once

#include "kernels/core/activation.cuh"
#include "kernels/core/stream.cuh"

namespace torch_ext::blocks {

template <class T, class Kind>
struct ActivationPoint {
  Wide<T> x;

  TX_DEVICE Wide<T> value() const { return Kind::value(x); }
  TX_DEVICE Wide<T> backward(Wide<T> grad) const { return Kind::backward(grad, x); }
};

template <Float16 T, class Gate>
class ActivationPoint<T, activations::Gated<Gate>> {
 public:
  TX_DEVICE explicit ActivationPoint(float x) : x_(finite_below(x)), gate_(Gate::of(x_)) {}

  TX_DEVICE float value() const { return multiply(x_, gate_); }
  TX_DEVICE float backward(float grad) const { return grad * derivative(Gate{}); }

 private:
  // A pre-activation that overflowed fp16 would give -inf * 0.
  TX_DEVICE static float finite_below(float x) {
    if constexpr (std::is_same_v<T, __half>) {
      asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(-kSaturation));
    }
    return x;
  }

  TX_DEVICE float derivative(activations::SigmoidGate) const {
    return fmaf(value(), 1 - gate_, gate_);
  }

  TX_DEVICE float derivative(activations::TanhGate tanh) const {
    const float square = fminf(multiply(x_, x_), kSaturation * kSaturation);
    const float inner =
        fmaf(square, static_cast<float>(3 * tanh.kCubic), static_cast<float>(tanh.kLinear));
    return fmaf(value() * (1 - gate_), inner, gate_);
  }

  TX_DEVICE float derivative(activations::NormalGate normal) const {
    return fmaf(x_, normal.slope(x_, gate_), gate_);
  }

  float x_, gate_;
};

}  // namespace torch_ext::blocks
