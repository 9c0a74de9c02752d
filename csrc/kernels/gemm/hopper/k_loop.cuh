// What the main loops have in common.
#pragma once

#include "kernels/core/ptx/wgmma.cuh"
#include "kernels/gemm/hopper/turn.cuh"

namespace torch_ext::gemm::hopper {

// A consumer's part of a tile, in wgmma's layout: one fragment for each band of 64 rows.
template <int kRows, int kCols>
using Accumulators = Fragment<Fragment<float, kCols / 2>, kRows / kMmaRows>;

// Calls issue(accumulate, release) for each full stage. That leaves one group of wgmmas in
// flight, so that the tensor cores never wait for this thread, and releases the stage before once
// none reads it.
template <class Fragments, int kBands, int kLag, class Issue>
TX_DEVICE void for_each_k_block(Fragment<Fragments, kBands>& accumulators, Pipeline& pipeline,
                                int k_blocks, const Turn<kLag>& turn, Issue issue) {
  int previous_stage = 0;
  int k_block = 0;
  // A loop that might not run would make ptxas copy the accumulators and serialise the wgmmas.
#pragma unroll 1
  do {
    turn.wait_before(k_block);
    pipeline.wait_until_full();
    issue(k_block > 0, [&] {
      if (k_block > 0) pipeline.release(previous_stage);
    });
    previous_stage = pipeline.stage();
    pipeline.advance();
  } while (++k_block < k_blocks);
  turn.pass();
  ptx::wgmma_wait<0>();
  pipeline.release(previous_stage);
#pragma unroll
  for (int band = 0; band < kBands; ++band) ptx::pin_registers(accumulators[band]);
}

// For a consumer with nothing to multiply, whose releases and turns the others still wait for.
template <int kLag>
TX_DEVICE void pass_k_blocks(Pipeline& pipeline, int k_blocks, const Turn<kLag>& turn) {
#pragma unroll 1
  for (int k_block = 0; k_block < k_blocks; ++k_block, pipeline.advance()) {
    turn.wait_before(k_block);
    pipeline.wait_until_full();
    __syncwarp();
    pipeline.release(pipeline.stage());
  }
  turn.pass();
}

// A wgmma takes 32 bytes of k, or 16 rows of a box. Descriptors count in units of 16 bytes.
TX_DEVICE constexpr int descriptor_step(bool k_major) {
  return (k_major ? 32 : 16 * kBlockKBytes) / 16;
}

// With both operands in shared memory.
template <Math kMath, bool kAKMajor, bool kBKMajor, class Fragments, int kBands, int kLag>
TX_DEVICE void multiply_from_stages(Fragment<Fragments, kBands>& accumulators,
                                    const BlockParams& block, Pipeline& pipeline, int first_row,
                                    int k_blocks, const Turn<kLag>& turn) {
  using T = TypeOf<traits_of(kMath).multiplied>;
  constexpr int kSteps = kBlockKBytes / 32;
  const bool converted = traits_of(kMath).converts && !block.b_k_major;
  const uint32_t stages = pipeline.stages_address();
  const uint64_t first_a = ptx::wgmma_descriptor(stages + first_row * kBlockKBytes, kBoxBytes);
  const uint64_t first_b = ptx::wgmma_descriptor(stages + block.b_offset, kBoxBytes);
  for_each_k_block(accumulators, pipeline, k_blocks, turn, [&](bool accumulate, auto release) {
    const uint64_t a = ptx::advance_descriptor(first_a, pipeline.stage_offset());
    const uint64_t b = ptx::advance_descriptor(first_b, pipeline.stage_offset());
    if (converted) pipeline.wait_until_converted();
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        ptx::wgmma<T, kAKMajor, kBKMajor>(accumulators[band],
                                          a + band * kBoxBytes / 16 + i * descriptor_step(kAKMajor),
                                          b + i * descriptor_step(kBKMajor), accumulate || i > 0);
      }
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<1>();
    release();
  });
}

}  // namespace torch_ext::gemm::hopper
