// The producer's half of the main loop: TMA loads into the pipeline.
#pragma once

#include "kernels/core/ptx/copy.cuh"
#include "kernels/gemm/hopper/pipeline.cuh"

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

}  // namespace torch_ext::gemm::hopper
