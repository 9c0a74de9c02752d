// The main loop for tf32, which wgmma reads only K-major. An N-major b is transposed in its stage,
// and an M-major a goes through registers.
#pragma once

#include "kernels/gemm/hopper/k_loop.cuh"
#include "kernels/gemm/hopper/wide_box.cuh"

namespace torch_ext::gemm::hopper {

// One wgmma's part of a, from the 8 values of k at `offset`. `row` is the thread's first.
TX_DEVICE Fragment<uint32_t, 4> load_m_major(int offset, unsigned row) {
  // Odd lanes read their second k first, which spreads a warp over all banks.
  const unsigned odd = lane_id() % 2;
  const auto values = make_fragment<4>([&](int i) {
    const unsigned k = lane_id() % 4 + 4 * (i / 2 ^ odd);
    return shared_value<uint32_t>(offset + m_major_offset(row + i % 2 * 8, k));
  });
  return make_fragment<4>([&](int i) { return odd ? values[i ^ 2] : values[i]; });
}

// This costs a third of the shared-memory traffic of transposing a in its stage.
template <class Fragments, int kBands>
TX_DEVICE void multiply_m_major(Fragment<Fragments, kBands>& accumulators, const BlockParams& block,
                                Pipeline& pipeline, int first_row, int k_blocks,
                                const Turn<0>& turn) {
  constexpr int kStepK = 8;
  const uint64_t first_b = ptx::wgmma_descriptor(pipeline.stages_address() + block.b_offset, 0);
  const int row = first_row + first_row_of_thread();
  for_each_k_block(accumulators, pipeline, k_blocks, turn, [&](bool accumulate, auto release) {
    const uint64_t b = ptx::advance_descriptor(first_b, pipeline.stage_offset());
    // One half of the k block is loaded while the tensor cores work on the other.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto step_of = [&](int i) { return 2 * half + i / kBands; };
      auto a = make_fragment<2 * kBands>([&](int i) {
        const int at = i % kBands * kMmaRows + step_of(i) * kStepK;
        return load_m_major(shared::kStages + pipeline.stage_offset() + at * kBlockKBytes, row);
      });
#pragma unroll
      for (int i = 0; i < 2 * kBands; ++i) ptx::pin_registers(a[i]);
      if (half == 0 && !block.b_k_major) pipeline.wait_until_converted();
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < 2 * kBands; ++i) {
        // Descriptors count in units of 16 bytes.
        ptx::wgmma<float>(accumulators[i % kBands], a[i],
                          b + step_of(i) * kStepK * sizeof(float) / 16,
                          accumulate || step_of(i) > 0);
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      if (half == 0) release();
    }
  });
}

template <int kRows, int kCols>
struct Tf32Loop {
  static constexpr Math kMath = Math::Tf32;
  static constexpr ConsumerShape kShape{kRows, kCols};
  static constexpr int kProducerRegisters = 88;
  static constexpr int kLag = 0;

  TX_DEVICE static void convert(const BlockParams& /*block*/, int b, int box) {
    WideBox(b + box * WideBox::kBytes).transpose();
  }

  template <class... Args>
  TX_DEVICE static void multiply(Accumulators<kRows, kCols>& accumulators, const BlockParams& block,
                                 Args&&... args) {
    if (block.a_k_major) {
      multiply_from_stages<kMath, true, true>(accumulators, block, args...);
    } else {
      multiply_m_major(accumulators, block, args...);
    }
  }
};

}  // namespace torch_ext::gemm::hopper
