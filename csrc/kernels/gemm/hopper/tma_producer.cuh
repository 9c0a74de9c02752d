// The producer for operands with aligned rows: TMA loads, shared within the cluster.
#pragma once

#include "kernels/core/ptx/copy.cuh"
#include "kernels/gemm/hopper/pipeline.cuh"

namespace torch_ext::gemm::hopper {

// Runs a warp's LoadJob in one thread.
template <Math kMath>
class TmaProducer {
  static constexpr int kBlockK = block_k(kMath);

 public:
  using Params = TmaParams;

  TX_DEVICE static void prefetch(const TmaParams& params, int warp) {
    if (warp < kWarpgroupWarps && takes_part(params, warp)) {
      ptx::prefetch_tensor_map(params.maps[params.jobs[warp].is_of_b]);
    }
  }

  TX_DEVICE static bool takes_part(const TmaParams& params, int warp) {
    return params.jobs[warp].boxes > 0;
  }

  TX_DEVICE TmaProducer(const TmaParams& params, const BlockParams& block, int warp)
      : job_(params.jobs[warp]), map_(*in_register(&params.maps[job_.is_of_b])) {
    const int rank = block.cluster.rank_of(blockIdx.x);
    const unsigned multicast = job_.multicast_by_rank >> 8 * rank;
    receivers_ = (multicast & 0xf) << (block.launched_rank(blockIdx.x) - rank);
    part_ = (multicast >> 4 & 0xf) * job_.multicast_rows;
    offset_ = job_.stage_offset + part_ * kBlockKBytes;
  }

  template <class Callback>
  TX_DEVICE void load(const WorkTile& tile, StageWriter& stages, Callback before_loading) const {
    const auto corner_at = corners_of(tile);
    ptx::BoxCorner at = corner_at(tile.k_first);
    int left = tile.k_end() - tile.k_first;
    int left_after_wrap = tile.k_first - tile.k_begin;
    before_loading();
    for (;;) {
      load_stages(stages, at, left);
      if (left_after_wrap == 0) return;
      at = corner_at(tile.k_begin);
      left = left_after_wrap;
      left_after_wrap = 0;
    }
  }

 protected:
  // Gives the first box's corner for a k block.
  TX_DEVICE auto corners_of(const WorkTile& tile) const {
    const int row = (job_.is_of_b != 0 ? tile.origin.col : tile.origin.row) + job_.first_row;
    const bool k_major = job_.x_step != 0;
    return [this, &tile, row, k_major](int k_block) {
      return ptx::BoxCorner{
          k_major ? k_block * kBlockK : row, (k_major ? row : k_block * kBlockK) + part_,
          tile.origin.inner * job_.inner_step, tile.origin.outer * job_.outer_step};
    };
  }

  // The shuffle stops the compiler from deriving the address again for every box.
  TX_DEVICE static const CUtensorMap* in_register(const CUtensorMap* map) {
    return reinterpret_cast<const CUtensorMap*>(
        __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(map), 0));
  }

  // At least one, for the k blocks from the one at `at` on.
  TX_DEVICE void load_stages(StageWriter& stages, ptx::BoxCorner at, int count) const {
#pragma unroll 1
    do {
      load_stage(stages, map_, at);
      stages.advance();
      at.x += job_.x_step;
      at.y += job_.y_step;
    } while (--count > 0);
  }

  TX_DEVICE void load_stage(const StageWriter& stages, const CUtensorMap& map,
                            ptx::BoxCorner at) const {
    const ptx::Mbarrier full = stages.acquire(job_.bytes);
    const uint32_t to = stages.address() + offset_;
    load_box(to, map, at, full);
#pragma unroll 1
    for (int box = 1; box < job_.boxes; ++box) {
      load_box(to + box * kBlockK * kBlockKBytes, map, {at.x + box * kBlockK, at.y, at.z, at.w},
               full);
    }
  }

  TX_DEVICE void load_box(uint32_t to, const CUtensorMap& map, ptx::BoxCorner at,
                          ptx::Mbarrier full) const {
    if (job_.multicast_rows != 0) {
      ptx::tma_multicast(to, map, at, full, receivers_);
    } else {
      ptx::tma_load(to, map, at, full);
    }
  }

  const LoadJob job_;
  const CUtensorMap& map_;
  int part_;
  int offset_;
  uint16_t receivers_;
};

}  // namespace torch_ext::gemm::hopper
