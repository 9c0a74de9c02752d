// The producer for operands with aligned rows: TMA loads, shared within the cluster.
#pragma once

#include "kernels/core/ptx/copy.cuh"
#include "kernels/gemm/hopper/pipeline.cuh"

namespace torch_ext::gemm::hopper {

// Runs a warp's LoadJob over the k blocks of one tile, in one thread.
template <Math kMath>
class TmaProducer {
  static constexpr int kBlockK = block_k(kMath);

 public:
  using Params = TmaParams;

  TX_DEVICE static void prefetch(const TmaParams& params, int warp) {
    if (warp < 2) ptx::prefetch_tensor_map(params.maps[warp]);
  }

  TX_DEVICE static bool takes_part(const TmaParams& params, int warp) {
    return params.jobs[warp].boxes > 0;
  }

  TX_DEVICE TmaProducer(const TmaParams& params, const BlockParams& block, int warp,
                        const WorkTile& tile)
      : job_(params.jobs[warp]),
        map_(params.maps[warp / 2]),
        tile_(tile),
        k_first_(tile.k_first),
        k_end_(tile.k_end()) {
    const Cluster& cluster = block.cluster;
    const int rank = cluster.rank_of(blockIdx.x);
    const int row = (warp < 2 ? tile.origin.row : tile.origin.col) + job_.first_row;
    // The blocks in a row of the cluster need the same a, and those in a column the same b.
    const int part = (warp < 2 ? cluster.col_of(rank) : cluster.row_of(rank)) * job_.multicast_rows;
    const int column = (1 << cluster.rows) - 1;
    const int first_row = (cluster.rows == 1 ? 0b1111 : 0b0101) & ((1 << cluster.size()) - 1);
    receivers_ =
        warp < 2 ? first_row << cluster.row_of(rank) : column << (rank - cluster.row_of(rank));
    corner_ = {job_.k_major ? 0 : row, (job_.k_major ? row : 0) + part,
               tile.origin.inner * job_.inner_step, tile.origin.outer * job_.outer_step};
    offset_ = job_.stage_offset + part * kBlockKBytes;
  }

  TX_DEVICE void load(Pipeline& pipeline) const {
    const int x_step = job_.k_major ? kBlockK : 0;
    const int y_step = kBlockK - x_step;
#pragma unroll 1
    for (int from = k_first_, to = k_end_; from < to; to = from, from = tile_.k_begin) {
      ptx::BoxCorner at{corner_.x + from * x_step, corner_.y + from * y_step, corner_.z, corner_.w};
#pragma unroll 1
      for (int left = to - from; left > 0; --left, at.x += x_step, at.y += y_step) {
        load_stage(pipeline, at);
        pipeline.advance();
      }
    }
  }

 private:
  TX_DEVICE void load_stage(const Pipeline& pipeline, ptx::BoxCorner at) const {
    const ptx::Mbarrier full = pipeline.acquire(job_.bytes);
    const uint32_t to = pipeline.stage_address() + offset_;
    load_box(to, at, full);
    if constexpr (traits_of(kMath).loaders_per_operand() == 2) {
      if (job_.boxes > 1) load_box(to + kBoxBytes, {at.x + kBlockK, at.y, at.z, at.w}, full);
    } else {
#pragma unroll 1
      for (int box = 1; box < job_.boxes; ++box) {
        load_box(to + box * kBlockK * kBlockKBytes, {at.x + box * kBlockK, at.y, at.z, at.w}, full);
      }
    }
  }

  TX_DEVICE void load_box(uint32_t to, ptx::BoxCorner at, ptx::Mbarrier full) const {
    if (job_.multicast_rows != 0) {
      ptx::tma_multicast(to, map_, at, full, receivers_);
    } else {
      ptx::tma_load(to, map_, at, full);
    }
  }

  const LoadJob job_;
  const CUtensorMap& map_;
  const WorkTile& tile_;
  int k_first_, k_end_;
  // At k = 0.
  ptx::BoxCorner corner_;
  int offset_;
  uint16_t receivers_;
};

}  // namespace torch_ext::gemm::hopper
