// A consumer's accumulators as an epilogue's Values. Each step is a pass of its own over the
// registers, so one that is not taken costs nothing.
#pragma once

#include "kernels/gemm/hopper/result_mover.cuh"

namespace torch_ext::gemm::hopper {

template <class T, int kRows, int kCols>
class AccumulatorTile {
 public:
  TX_DEVICE AccumulatorTile(Accumulators<kRows, kCols>& registers, const ConsumerTile& tile,
                            ResultMover<T, kRows, kCols>& mover)
      : registers_(registers), tile_(tile), mover_(mover) {}

  template <class Step>
  TX_DEVICE void map(Step step) {
#pragma unroll
    for (int band = 0; band < kRows / kMmaRows; ++band) registers_[band] = step(registers_[band]);
  }

  template <class Step>
  TX_DEVICE void combine_bias(Step step) {
    mover_.combine_bias(registers_, tile_, step);
  }

  template <class Step>
  TX_DEVICE void combine_c(Step step) {
    mover_.combine_c(registers_, tile_, step);
  }

  template <class Step>
  TX_DEVICE void store(bool maps, Step step) {
    mover_.store(registers_, tile_, maps, step);
  }

 private:
  Accumulators<kRows, kCols>& registers_;
  const ConsumerTile& tile_;
  ResultMover<T, kRows, kCols>& mover_;
};

}  // namespace torch_ext::gemm::hopper
