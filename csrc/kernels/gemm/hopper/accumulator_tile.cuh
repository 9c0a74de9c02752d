// A consumer's accumulators as an epilogue's Values. Each step is a pass of its own over the
// registers, so one that is not taken costs nothing.
#pragma once

#include "kernels/gemm/hopper/result_mover.cuh"

namespace torch_ext::gemm::hopper {

template <int kRows, int kCols, class Mover>
class AccumulatorTile {
 public:
  static constexpr ConsumerShape kShape{kRows, kCols};
  static constexpr bool kIsGrouped = Mover::kIsGrouped;

  TX_DEVICE AccumulatorTile(Accumulators<kRows, kCols>& registers, const ConsumerTile& tile,
                            Mover& mover)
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

  // For an epilogue with its own Params.
  TX_DEVICE Accumulators<kRows, kCols>& registers() const { return registers_; }
  TX_DEVICE const ConsumerTile& tile() const { return tile_; }
  TX_DEVICE const Mover& mover() const { return mover_; }

 private:
  Accumulators<kRows, kCols>& registers_;
  const ConsumerTile& tile_;
  Mover& mover_;
};

}  // namespace torch_ext::gemm::hopper
