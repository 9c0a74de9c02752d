// The main loop for fp16 and bf16, which wgmma reads from the stages in any layout.
#pragma once

#include "kernels/gemm/hopper/k_loop.cuh"

namespace torch_ext::gemm::hopper {

// It also multiplies narrower tiles, down to kLeastCols, and leaves their other accumulators 0.
template <Math kKind, int kRows, int kCols, int kLeastCols = kCols>
struct HalfLoop {
  static constexpr bool kNarrows = kLeastCols < kCols;
  static constexpr Math kMath = kKind;
  static constexpr ConsumerShape kShape{kRows, kCols};
  static constexpr int kProducerRegisters = 40;
  // One consumer alone cannot fill the tensor cores with a small tile.
  static constexpr int kLag = kShape.is_medium() ? 3 : 0;

  // wgmma takes the width and the layouts as immediates. Branching here, around a short loop,
  // spares the build many copies of the epilogue.
  template <class... Args>
  TX_DEVICE static void multiply(Accumulators<kRows, kCols>& accumulators, const BlockParams& block,
                                 Args&&... args) {
    constexpr int kWidths = (kCols - kLeastCols) / kColsStep + 1;
    with_constant<0, kWidths>((kCols - block.tile_cols) / kColsStep, [&](auto steps) {
      constexpr int kWidth = kCols - steps * kColsStep;
      if constexpr (kWidth == kCols) {
        multiply_width(accumulators, block, args...);
      } else {
        Accumulators<kRows, kWidth> sums;
        multiply_width(sums, block, args...);
        accumulators = make_fragment<kRows / kMmaRows>([&](int band) {
          return make_fragment<kCols / 2>(
              [&](int i) { return i < kWidth / 2 ? sums[band][i] : 0; });
        });
      }
    });
  }

 private:
  template <class Sums, class... Args>
  TX_DEVICE static void multiply_width(Sums& accumulators, const BlockParams& block,
                                       Args&&... args) {
    if (block.a_k_major && block.b_k_major) {
      multiply_from_stages<kMath, true, true>(accumulators, block, args...);
    } else if (block.a_k_major) {
      multiply_from_stages<kMath, true, false>(accumulators, block, args...);
    } else if (block.b_k_major) {
      multiply_from_stages<kMath, false, true>(accumulators, block, args...);
    } else {
      multiply_from_stages<kMath, false, false>(accumulators, block, args...);
    }
  }
};

}  // namespace torch_ext::gemm::hopper
