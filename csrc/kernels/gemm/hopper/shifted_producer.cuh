// The producer for an a with unaligned rows. Every eighth row of 16 bits, or fourth of 32, is
// equally far from a 16-byte boundary, so TMA can load each such phase from the boundary before it.
#pragma once

#include "kernels/gemm/hopper/tma_producer.cuh"

namespace torch_ext::gemm::hopper {

template <Math kMath>
class ShiftedProducer : TmaProducer<kMath> {
  using Base = TmaProducer<kMath>;
  static constexpr int kPhases = phases_of(kMath);

 public:
  using Params = ShiftedParams;

  TX_DEVICE static void prefetch(const Params& params, int warp) {
    if (warp < kPhases) ptx::prefetch_tensor_map(params.phases[warp]);
    if (warp == kPhases) ptx::prefetch_tensor_map(params.jobs.maps[1]);
  }

  TX_DEVICE static bool takes_part(const Params& params, int warp) {
    return Base::takes_part(params.jobs, warp);
  }

  TX_DEVICE ShiftedProducer(const Params& params, const BlockParams& block, int warp)
      : Base(params.jobs, block, warp), phases_(params.phases), sharers_(block.cluster.cols) {}

  template <class Callback>
  TX_DEVICE void load(const WorkTile& tile, StageWriter& stages, Callback before_loading) const {
    const LoadJob& job = this->job_;
    if (job.is_of_b != 0) return Base::load(tile, stages, before_loading);
    const bool k_major = this->k_major();
    ptx::BoxCorner at{tile.origin.row, tile.origin.row / kPhases,
                      tile.origin.inner * job.inner_step, tile.origin.outer * job.outer_step};
    before_loading();
    int k_block = tile.k_first;
#pragma unroll 1
    for (int left = tile.k_blocks; left > 0; --left, stages.advance()) {
      if (k_major) {
        at.x = k_block * block_k(kMath);
      } else {
        at.y = k_block * (block_k(kMath) / kPhases);
      }
      const ptx::Mbarrier full = stages.acquire(job.bytes);
#pragma unroll 1
      for (int box = this->part_; box < job.boxes; box += sharers_) {
        const int phase = job.first_row + box;
        this->load_box(stages.address() + phase * phase_bytes(k_major, kMath), phases_[phase], at,
                       full);
      }
      if (++k_block == tile.k_end()) k_block = tile.k_begin;
    }
  }

 private:
  const CUtensorMap* phases_;
  // The blocks that take turns at loading the phases for all.
  int sharers_;
};

}  // namespace torch_ext::gemm::hopper
