// The consumers' main loop for a tf32 a that is M-major, which wgmma cannot read. Taking it through
// registers costs a third of the shared-memory traffic of transposing it in its stage.
#pragma once

#include "kernels/core/ptx/wgmma.cuh"
#include "kernels/gemm/hopper/turn.cuh"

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

template <class Fragments, int kBlocks>
TX_DEVICE void multiply_m_major(Fragment<Fragments, kBlocks>& accumulators,
                                const KernelParams& params, Pipeline& pipeline, int first_row,
                                int k_blocks, const Turn<0>& turn) {
  constexpr int kStepK = 8;
  const uint64_t first_b =
      ptx::wgmma_descriptor(pipeline.stages_address() + params.b().stage_offset, 0);
  const int row = first_row + first_row_of_thread();
  int previous_stage = 0;
  int k_block = 0;
#pragma unroll 1
  do {
    const uint64_t b = ptx::advance_descriptor(first_b, pipeline.stage_offset());
    pipeline.wait_until_full();
    // One half of the k block is loaded while the tensor cores work on the other.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto step_of = [&](int i) { return 2 * half + i / kBlocks; };
      auto a = make_fragment<2 * kBlocks>([&](int i) {
        const int line = i % kBlocks * kMmaRows + step_of(i) * kStepK;
        return load_m_major(shared::kStages + pipeline.stage_offset() + line * kBlockKBytes, row);
      });
#pragma unroll
      for (int i = 0; i < 2 * kBlocks; ++i) ptx::pin_registers(a[i]);
      if (half == 0 && !params.b().k_major) pipeline.wait_until_converted();
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < 2 * kBlocks; ++i) {
        // Descriptors count in units of 16 bytes.
        ptx::wgmma<float>(accumulators[i % kBlocks], a[i],
                          b + step_of(i) * kStepK * sizeof(float) / 16,
                          k_block > 0 || step_of(i) > 0);
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      if (half == 0 && k_block > 0) pipeline.release(previous_stage);
    }
    previous_stage = pipeline.stage();
    pipeline.advance();
  } while (++k_block < k_blocks);
  turn.pass();
  ptx::wgmma_wait<0>();
  pipeline.release(previous_stage);
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) ptx::pin_registers(accumulators[block]);
}

}  // namespace torch_ext::gemm::hopper
