// The main loop for fp16 and bf16, which wgmma reads from the stages in any layout.
#pragma once

#include "kernels/gemm/hopper/k_loop.cuh"

namespace torch_ext::gemm::hopper {

template <Math kKind, int kRows, int kCols>
struct HalfLoop {
  static constexpr Math kMath = kKind;
  static constexpr ConsumerShape kShape{kRows, kCols};
  static constexpr int kProducerRegisters = 40;
  // One consumer alone cannot fill the tensor cores with a small tile.
  static constexpr int kLag = kShape.is_medium() ? 3 : 0;

  // wgmma takes the layouts as immediates. Branching here, around a short loop, spares the build
  // four copies of the epilogue.
  template <class... Args>
  TX_DEVICE static void multiply(Accumulators<kRows, kCols>& accumulators, const BlockParams& block,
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
