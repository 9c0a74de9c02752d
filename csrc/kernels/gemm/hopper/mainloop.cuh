// The consumers' half of the main loop: wgmma out of the pipeline.
#pragma once

#include "kernels/core/ptx/wgmma.cuh"
#include "kernels/gemm/hopper/split_loop.cuh"

namespace torch_ext::gemm::hopper {

// A consumer's part of a tile, in wgmma's layout: one fragment for each 64 rows.
template <int kRows, int kCols>
using Accumulators = Fragment<Fragment<float, kCols / 2>, kRows / kMmaRows>;

// Calls issue(accumulate, release) for each full stage. That leaves one group of wgmmas in
// flight, so that the tensor cores never wait for this thread, and releases the stage before once
// none reads it.
template <class Fragments, int kBlocks, int kLag, class Issue>
TX_DEVICE void for_each_k_block(Fragment<Fragments, kBlocks>& accumulators, Pipeline& pipeline,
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
  for (int block = 0; block < kBlocks; ++block) ptx::pin_registers(accumulators[block]);
}

template <class T, bool kAKMajor, bool kBKMajor, class Fragments, int kBlocks, int kLag>
TX_DEVICE void multiply_in_layout(Fragment<Fragments, kBlocks>& accumulators,
                                  const KernelParams& params, Pipeline& pipeline, int first_row,
                                  int k_blocks, const Turn<kLag>& turn) {
  // A wgmma takes 32 bytes of k, or 16 rows of a box. Descriptors count in units of 16 bytes.
  constexpr int kSteps = kBlockKBytes / 32;
  constexpr auto step = [](bool k_major) { return (k_major ? 32 : 16 * kBlockKBytes) / 16; };
  const bool converted = !Float16<T> && !params.b().k_major;
  const uint32_t stages = pipeline.stages_address();
  const uint64_t first_a = ptx::wgmma_descriptor(stages + first_row * kBlockKBytes, kBoxBytes);
  const uint64_t first_b = ptx::wgmma_descriptor(stages + params.b().stage_offset, kBoxBytes);
  for_each_k_block(accumulators, pipeline, k_blocks, turn, [&](bool accumulate, auto release) {
    const uint64_t a = ptx::advance_descriptor(first_a, pipeline.stage_offset());
    const uint64_t b = ptx::advance_descriptor(first_b, pipeline.stage_offset());
    if (converted) pipeline.wait_until_converted();
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        ptx::wgmma<T, kAKMajor, kBKMajor>(accumulators[block],
                                          a + block * kBoxBytes / 16 + i * step(kAKMajor),
                                          b + i * step(kBKMajor), accumulate || i > 0);
      }
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<1>();
    release();
  });
}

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

// wgmma cannot read an M-major tf32 a. Taking it through registers costs a third of the
// shared-memory traffic of transposing it in its stage.
template <class Fragments, int kBlocks>
TX_DEVICE void multiply_m_major(Fragment<Fragments, kBlocks>& accumulators,
                                const KernelParams& params, Pipeline& pipeline, int first_row,
                                int k_blocks, const Turn<0>& turn) {
  constexpr int kStepK = 8;
  const uint64_t first_b =
      ptx::wgmma_descriptor(pipeline.stages_address() + params.b().stage_offset, 0);
  const int row = first_row + first_row_of_thread();
  for_each_k_block(accumulators, pipeline, k_blocks, turn, [&](bool accumulate, auto release) {
    const uint64_t b = ptx::advance_descriptor(first_b, pipeline.stage_offset());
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
                          accumulate || step_of(i) > 0);
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      if (half == 0) release();
    }
  });
}

// wgmma takes the layouts as immediates. Branching here, around a short loop, spares the build
// four copies of the epilogue.
template <class T, Math kMath, class Fragments, class... Args>
TX_DEVICE void multiply_tile(Fragments& accumulators, const KernelParams& params, Args&&... args) {
  if constexpr (kMath == Math::Fp32) {
    multiply_split(accumulators[0], params, args...);
  } else if constexpr (kMath == Math::Tf32) {
    if (params.a().k_major) {
      multiply_in_layout<T, true, true>(accumulators, params, args...);
    } else {
      multiply_m_major(accumulators, params, args...);
    }
  } else if (params.a().k_major && params.b().k_major) {
    multiply_in_layout<T, true, true>(accumulators, params, args...);
  } else if (params.a().k_major) {
    multiply_in_layout<T, true, false>(accumulators, params, args...);
  } else if (params.b().k_major) {
    multiply_in_layout<T, false, true>(accumulators, params, args...);
  } else {
    multiply_in_layout<T, false, false>(accumulators, params, args...);
  }
}

}  // namespace torch_ext::gemm::hopper
