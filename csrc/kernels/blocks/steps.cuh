// The pointwise steps between the layers of an MLP.
#pragma once

#include "kernels/core/activation.cuh"
#include "kernels/core/fragment.cuh"

namespace torch_ext::blocks {

struct ForwardSteps {
  static constexpr bool kIsForward = true, kOfExperts = false;

  template <class Point>
  struct Plain {
    static constexpr int kInputs = 0, kOutputs = 2;
    static constexpr bool kSums = false;

    template <class C>
    TX_DEVICE static Fragment<C, kOutputs> apply(C up, Fragment<C, 1> /*nothing*/) {
      return {Point{up}.value(), up};
    }
  };

  template <class Point>
  struct Gated {
    static constexpr int kInputs = 1, kOutputs = 2;
    static constexpr bool kSums = false;

    template <class C>
    TX_DEVICE static Fragment<C, kOutputs> apply(C up, Fragment<C, kInputs> gate) {
      return {multiply(Point{gate[0]}.value(), up), up};
    }
  };
};

struct BackwardSteps {
  static constexpr bool kIsForward = false, kOfExperts = false;

  template <class Point>
  struct Plain {
    static constexpr int kInputs = 1, kOutputs = 2;
    static constexpr bool kSums = true;

    template <class C>
    TX_DEVICE static Fragment<C, kOutputs> apply(C grad, Fragment<C, kInputs> up) {
      const Point at{up[0]};
      return {at.backward(grad), at.value()};
    }
  };

  template <class Point>
  struct Gated {
    static constexpr int kInputs = 2, kOutputs = 3;
    static constexpr bool kSums = false;

    template <class C>
    TX_DEVICE static Fragment<C, kOutputs> apply(C grad, Fragment<C, kInputs> inputs) {
      const C up = inputs[0];
      const Point gate{inputs[1]};
      const C activated = gate.value();
      return {multiply(grad, activated), gate.backward(multiply(grad, up)),
              multiply(activated, up)};
    }
  };
};

}  // namespace torch_ext::blocks
