// activation(alpha * x + bias + beta * c): the epilogue of gemm and splitk_reduce.
#pragma once

#include "kernels/core/activation.cuh"
#include "kernels/core/epilogue.cuh"
#include "kernels/core/linear_scaling.cuh"

namespace torch_ext {

template <class Compute>
class LinearEpilogue {
 public:
  TX_DEVICE explicit LinearEpilogue(const Output& output) : output_(output), scaling_(output) {}

  TX_DEVICE bool reads_c() const { return scaling_.needs_source(); }

  template <Values V>
  TX_DEVICE void operator()(V& values) const {
    if (scaling_.changes_accumulated())
      values.map([&](const auto& x) { return scaling_.scale(x); });
    if (output_.bias) values.combine_bias([](const auto& x, const auto& b) { return add(x, b); });
    if (__builtin_expect(reads_c(), 0)) {
      values.combine_c([&](const auto& x, const auto& c) { return scaling_.add_source(x, c); });
    }
    values.store(output_.activation != Activation::None,
                 [&](const auto& x) { return activate(output_.activation, x); });
  }

 private:
  const Output& output_;
  LinearScaling<Compute> scaling_;
};

}  // namespace torch_ext
