// The two halves of the main loop: TMA loads into the pipeline, and wgmma out of it.
#pragma once

#include "kernels/core/ptx/copy.cuh"
#include "kernels/core/ptx/wgmma.cuh"
#include "kernels/gemm/hopper/split_loop.cuh"
#include "kernels/gemm/hopper/tf32_loop.cuh"

namespace torch_ext::gemm::hopper {

// Runs a LoadJob over some k blocks of a tile, in one thread.
template <Math kMath>
class BoxLoader {
  static constexpr int kBlockK = block_k(kMath);

 public:
  TX_DEVICE BoxLoader(const KernelParams& params, int warp, int rank, int tile, int k_begin,
                      int k_end)
      : job_(params.jobs[warp]), map_(params.operand_maps[warp / 2]), k_blocks_(k_end - k_begin) {
    const TileOrigin origin = params.schedule.order.origin(tile, rank);
    const int row = (warp < 2 ? origin.row : origin.col) + job_.first_row;
    const int k = k_begin * kBlockK;
    // The blocks in a row of the cluster share a, and those in a column share b.
    const TileOrder& order = params.schedule.order;
    const int part = (warp < 2 ? order.col_of(rank) : order.row_of(rank)) * job_.multicast_rows;
    const int column = (1 << order.cluster_rows) - 1;
    const int first_row =
        (order.cluster_rows == 1 ? 0b1111 : 0b0101) & ((1 << order.cluster_size()) - 1);
    sharers_ = warp < 2 ? first_row << order.row_of(rank) : column << (rank - order.row_of(rank));
    corner_ = {job_.k_major ? k : row, (job_.k_major ? row : k) + part,
               origin.inner * job_.inner_step, origin.outer * job_.outer_step};
    offset_ = job_.stage_offset + part * kBlockKBytes;
  }

  TX_DEVICE void load(Pipeline& pipeline) const {
    const int x_step = job_.k_major ? kBlockK : 0;
    ptx::BoxCorner at = corner_;
#pragma unroll 1
    for (int left = k_blocks_; left > 0; --left, at.x += x_step, at.y += kBlockK - x_step) {
      const ptx::Mbarrier full = pipeline.acquire(job_.bytes);
      const uint32_t to = pipeline.stage_address() + offset_;
      load_box(to, at, full);
      if constexpr (kMath == Math::Half) {
        if (job_.boxes > 1) load_box(to + kBoxBytes, {at.x + kBlockK, at.y, at.z, at.w}, full);
      } else {
#pragma unroll 1
        for (int box = 1; box < job_.boxes; ++box) {
          load_box(to + box * kBlockK * kBlockKBytes, {at.x + box * kBlockK, at.y, at.z, at.w},
                   full);
        }
      }
      pipeline.advance();
    }
  }

 private:
  TX_DEVICE void load_box(uint32_t to, ptx::BoxCorner at, ptx::Mbarrier full) const {
    if (job_.multicast_rows != 0) {
      ptx::tma_multicast(to, map_, at, full, sharers_);
    } else {
      ptx::tma_load(to, map_, at, full);
    }
  }

  const LoadJob job_;
  const CUtensorMap& map_;
  int k_blocks_;
  ptx::BoxCorner corner_;
  int offset_;
  uint16_t sharers_;
};

// A consumer's part of a tile, in wgmma's layout: one fragment for each 64 rows.
template <int kRows, int kCols>
using Accumulators = Fragment<Fragment<float, kCols / 2>, kRows / kMmaRows>;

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
  int previous_stage = 0;
  int k_block = 0;
  // A loop that might not run would make ptxas copy the accumulators and serialise the wgmmas.
#pragma unroll 1
  do {
    const uint64_t a = ptx::advance_descriptor(first_a, pipeline.stage_offset());
    const uint64_t b = ptx::advance_descriptor(first_b, pipeline.stage_offset());
    turn.wait_before(k_block);
    pipeline.wait_until_full();
    if (converted) pipeline.wait_until_converted();
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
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
  turn.pass();
  ptx::wgmma_wait<0>();
  pipeline.release(previous_stage);
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) ptx::pin_registers(accumulators[block]);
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
