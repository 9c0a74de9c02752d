// alpha * accumulated + beta * source, for the GEMM epilogue and the split-K reduction.
#pragma once

#include "kernels/core/output.h"
#include "kernels/core/stream.cuh"

namespace torch_ext {

// A term whose factor is 0 is left out, not multiplied, so a NaN in it goes nowhere.
template <class Compute>
class LinearScaling {
 public:
  LinearScaling() = default;
  TX_DEVICE explicit LinearScaling(const Output& output)
      : alpha_(read(output.alpha)), beta_(output.c ? read(output.beta) : Compute{0}) {}

  TX_DEVICE bool needs_source() const { return beta_ != 0; }

  TX_DEVICE bool changes_accumulated() const { return alpha_ != 1; }

  template <int kSize>
  TX_DEVICE Fragment<Compute, kSize> scale(const Fragment<Compute, kSize>& accumulated) const {
    const auto unless_left_out = [&](int i) { return alpha_ == 0 ? Compute{0} : accumulated[i]; };
    return multiply(alpha_, make_fragment<kSize>(unless_left_out));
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

  Compute alpha_ = 1;
  Compute beta_ = 0;
};

}  // namespace torch_ext
