// alpha * accumulated + beta * source.
#pragma once

#include <cmath>

#include "kernels/core/output.h"
#include "kernels/core/stream.cuh"

namespace torch_ext {

// A term whose factor is 0 is left out, not multiplied, so a NaN in it goes nowhere.
template <class Compute>
class LinearScaling {
 public:
  // It only loads the factors, so that nothing waits for them before they are used.
  TX_DEVICE explicit LinearScaling(const Output& output)
      : output_(output),
        alpha_(read(output.alpha)),
        beta_(output.c ? read(output.beta) : 0),
        idle_beta_(output.c && output.beta.always_multiplies ? NAN : 0) {}

  TX_DEVICE bool needs_source() const { return beta_ != idle_beta_; }

  TX_DEVICE bool changes_accumulated() const { return alpha_ != 1; }

  template <int kSize>
  TX_DEVICE Fragment<Compute, kSize> scale(const Fragment<Compute, kSize>& accumulated) const {
    // Choosing between the results instead would make a branch, for which ptxas copies a whole
    // tile.
    const bool is_left_out = alpha_ == 0 && !output_.alpha.always_multiplies;
    return make_fragment<kSize>(
        [&](int i) { return multiply(alpha_, is_left_out ? alpha_ : accumulated[i]); });
  }

  // Only if the source is needed.
  template <int kSize>
  TX_DEVICE Fragment<Compute, kSize> add_source(const Fragment<Compute, kSize>& scaled,
                                                const Fragment<Compute, kSize>& source) const {
    return multiply_add(beta_, source, scaled);
  }

 private:
  TX_DEVICE static Compute read(const Scale& scale) {
    return scale.pointer ? load_scalar<Compute>(scale.pointer, scale.dtype)
                         : static_cast<Compute>(scale.value);
  }

  const Output& output_;
  Compute alpha_;
  Compute beta_;
  // The one that leaves c out, or NaN for none. A small tile has time for just one comparison.
  Compute idle_beta_;
};

}  // namespace torch_ext
