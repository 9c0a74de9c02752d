// The two halves of the main loop: TMA loads into the pipeline, and wgmma out of it.
#pragma once

#include "kernels/core/ptx/copy.cuh"
#include "kernels/core/ptx/wgmma.cuh"
#include "kernels/gemm/hopper/pipeline.cuh"

namespace torch_ext::gemm::hopper {

// 64 rows of a K-major operand, or one box of an M- or N-major one.
inline constexpr int kBoxBytes = kMmaRows * kBlockKBytes;

// The boxes that one block loads for one operand of one tile.
class OperandBoxes {
 public:
  TX_DEVICE OperandBoxes(const OperandLoad& load, const TileOrigin& origin, int first_row, int rank)
      : load_(load),
        half_(load.multicast ? rank * load.box_rows : 0),
        row_(first_row),
        inner_(origin.inner * load.inner_step),
        outer_(origin.outer * load.outer_step) {}

  // Calls visit(corner, offset in the stage) for each box of a k block.
  template <class Visit>
  TX_DEVICE void for_each(int k_block, Visit visit) const {
    const int k = k_block * kBlockK;
    const int offset = load_.stage_offset + half_ * kBlockKBytes;
    if (load_.k_major) return visit(ptx::BoxCorner{k, row_ + half_, inner_, outer_}, offset);
#pragma unroll 1
    for (int box = 0; box < load_.boxes; ++box) {
      visit(ptx::BoxCorner{row_ + box * kMmaRows, k + half_, inner_, outer_},
            offset + box * kBoxBytes);
    }
  }

  TX_DEVICE void load(const CUtensorMap& map, int k_block, uint32_t stage,
                      ptx::Mbarrier full) const {
    for_each(k_block, [&](ptx::BoxCorner corner, int offset) {
      if (load_.multicast) {
        ptx::tma_load_to_pair(stage + offset, map, corner, full);
      } else {
        ptx::tma_load(stage + offset, map, corner, full);
      }
    });
  }

  TX_DEVICE void prefetch(const CUtensorMap& map, int k_block) const {
    for_each(k_block, [&](ptx::BoxCorner corner, int) { ptx::tma_prefetch(map, corner); });
  }

 private:
  const OperandLoad& load_;
  int half_, row_, inner_, outer_;
};

// Runs in one thread.
class TileLoader {
 public:
  TX_DEVICE TileLoader(const KernelParams& params, const TileOrigin& origin, int rank)
      : params_(params),
        a_(params.a, origin, origin.row, rank),
        b_(params.b, origin, origin.col, rank) {}

  TX_DEVICE void load(const Work& work, Pipeline& pipeline) const {
#pragma unroll 1
    for (int k_block = work.k_begin; k_block < work.k_end; ++k_block, pipeline.advance()) {
      const ptx::Mbarrier full = pipeline.acquire();
      a_.load(params_.a_map, k_block, pipeline.stage_address(), full);
      b_.load(params_.b_map, k_block, pipeline.stage_address(), full);
    }
  }

  TX_DEVICE void prefetch(int k_block) const {
    a_.prefetch(params_.a_map, k_block);
    b_.prefetch(params_.b_map, k_block);
  }

 private:
  const KernelParams& params_;
  OperandBoxes a_, b_;
};

// A consumer's part of a tile, in wgmma's layout: one fragment for each 64 rows.
template <int kRows, int kCols>
using Accumulators = Fragment<Fragment<float, kCols / 2>, kRows / kMmaRows>;

template <class T, bool kAKMajor, bool kBKMajor, class Fragments, int kBlocks, class Issued>
TX_DEVICE void multiply_in_layout(Fragment<Fragments, kBlocks>& accumulators,
                                  const KernelParams& params, Pipeline& pipeline, int first_row,
                                  int k_blocks, Issued all_issued) {
  constexpr int kStepK = 16;
  // Descriptors count in units of 16 bytes.
  constexpr auto step = [](bool k_major) { return kStepK * (k_major ? 2 : kBlockKBytes) / 16; };
  int previous_stage = 0;
  int k_block = 0;
  // A loop that might not run would make ptxas copy the accumulators and serialise the wgmmas.
#pragma unroll 1
  do {
    const uint32_t stage = pipeline.stage_address();
    const uint64_t a = ptx::wgmma_descriptor(stage + first_row * kBlockKBytes, kBoxBytes);
    const uint64_t b = ptx::wgmma_descriptor(stage + params.b.stage_offset, kBoxBytes);
    pipeline.wait_until_full();
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kBlockK / kStepK; ++i) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        ptx::wgmma<T, kAKMajor, kBKMajor>(accumulators[block],
                                          a + block * kBoxBytes / 16 + i * step(kAKMajor),
                                          b + i * step(kBKMajor), k_block > 0 || i > 0);
      }
    }
    ptx::wgmma_commit();
    // One group stays in flight, so that the tensor cores never wait for this thread.
    ptx::wgmma_wait<1>();
    if (k_block > 0) pipeline.release(previous_stage);
    previous_stage = pipeline.stage();
    pipeline.advance();
  } while (++k_block < k_blocks);
  all_issued();
  ptx::wgmma_wait<0>();
  pipeline.release(previous_stage);
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) ptx::pin_registers(accumulators[block]);
}

// wgmma takes the layouts as immediates. Branching here, around a short loop, spares the build
// four copies of the epilogue.
template <class T, class Fragments, class... Args>
TX_DEVICE void multiply_tile(Fragments& accumulators, const KernelParams& params, Args&&... args) {
  if (params.a.k_major && params.b.k_major) {
    multiply_in_layout<T, true, true>(accumulators, params, args...);
  } else if (params.a.k_major) {
    multiply_in_layout<T, true, false>(accumulators, params, args...);
  } else if (params.b.k_major) {
    multiply_in_layout<T, false, true>(accumulators, params, args...);
  } else {
    multiply_in_layout<T, false, false>(accumulators, params, args...);
  }
}

}  // namespace torch_ext::gemm::hopper
