// alpha * accumulated + beta * source.
#pragma once

#include "kernels/core/output.h"
#include "kernels/core/stream.cuh"

namespace torch_ext {

// A term whose factor is 0 is left out, not multiplied, so a NaN in it goes nowhere. Here a
// factor of -0 stands for that, and +0 for one that multiplies all the same.
template <class Compute>
class LinearScaling {
 public:
  TX_DEVICE explicit LinearScaling(const Output& output)
      : alpha_(read(output.alpha)), beta_(output.c ? read(output.beta) : kLeftOut) {}

  TX_DEVICE bool needs_source() const { return !is_left_out(beta_); }

  TX_DEVICE bool changes_accumulated() const { return alpha_ != 1; }

  template <int kSize>
  TX_DEVICE Fragment<Compute, kSize> scale(const Fragment<Compute, kSize>& accumulated) const {
    const auto unless_left_out = [&](int i) {
      return is_left_out(alpha_) ? kLeftOut : accumulated[i];
    };
    return multiply(alpha_, make_fragment<kSize>(unless_left_out));
  }

  // Only if the source is needed.
  template <int kSize>
  TX_DEVICE Fragment<Compute, kSize> add_source(const Fragment<Compute, kSize>& scaled,
                                                const Fragment<Compute, kSize>& source) const {
    return multiply_add(beta_, source, scaled);
  }

 private:
  static constexpr Compute kLeftOut = -0.0;

  TX_DEVICE static bool is_left_out(float factor) { return __float_as_int(factor) == INT32_MIN; }
  TX_DEVICE static bool is_left_out(double factor) { return factor == 0 && signbit(factor); }

  TX_DEVICE static Compute read(const Scale& scale) {
    const Compute factor = scale.pointer ? load_scalar<Compute>(scale.pointer, scale.dtype)
                                         : static_cast<Compute>(scale.value);
    return factor != 0 ? factor : scale.always_multiplies ? Compute{0} : kLeftOut;
  }

  Compute alpha_;
  Compute beta_;
};

}  // namespace torch_ext
