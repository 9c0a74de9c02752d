// alpha * accumulated + beta * source, for the GEMM epilogue and the split-K reduction.
#pragma once

#include "kernels/core/output.h"
#include "kernels/core/stream.cuh"

namespace torch_ext {

// A term whose factor is 0 is left out, not multiplied, so a NaN in it goes nowhere.
template <class Compute>
class LinearScaling {
 public:
  TX_DEVICE explicit LinearScaling(const Output& output)
      : alpha_(read(output.alpha)), beta_(output.c ? read(output.beta) : Compute{0}) {}

  TX_DEVICE bool needs_source() const { return beta_ != 0; }

  // `load_source` is called only if the source is needed.
  template <int kSize, class LoadSource>
  TX_DEVICE Fragment<Compute, kSize> operator()(Fragment<Compute, kSize> accumulated,
                                                LoadSource load_source) const {
    if (alpha_ != 1) {
      accumulated = alpha_ == 0 ? Fragment<Compute, kSize>{} : multiply(alpha_, accumulated);
    }
    return needs_source() ? multiply_add(beta_, load_source(), accumulated) : accumulated;
  }

 private:
  TX_DEVICE static Compute read(const Scale& scale) {
    return scale.pointer ? load_scalar<Compute>(scale.pointer, scale.dtype)
                         : static_cast<Compute>(scale.value);
  }

  Compute alpha_;
  Compute beta_;
};

}  // namespace torch_ext
