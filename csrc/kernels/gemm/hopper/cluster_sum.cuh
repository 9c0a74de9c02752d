// Split-K inside a cluster. Each block has multiplied one slice of the same tile, and has no other
// work. The slices take turns at owning a warp's rows, and the others send it their sums.
#pragma once

#include "kernels/gemm/hopper/k_loop.cuh"

namespace torch_ext::gemm::hopper {

// One consumer warp's part in it.
class ClusterSum {
 public:
  // By one thread, before the cluster's first barrier.
  TX_DEVICE static void set_up(const BlockParams& block) {
    stages_free().init(block.warps_per_tile() * block.cluster_slices);
    received().init(block.warps_per_tile() >> log2_slices(block));
  }

  TX_DEVICE ClusterSum(const BlockParams& block, int warp) : block_(block), warp_(warp) {}

  // Always, for a tile that is not split in this way.
  TX_DEVICE bool owns_rows() const { return distance() == 0; }

  // Afterwards the owner holds the total. `has_results` is the same in every slice.
  template <class Fragments, int kBands>
  TX_DEVICE void add(Fragment<Fragments, kBands>& sums, int cols, bool has_results) const {
    constexpr int kPerBand = sizeof(Fragments) / kVectorBytes;
    constexpr int kRowBytes = kWarpSize * kVectorBytes;
    constexpr int kWarpBytes = kBands * kPerBand * kRowBytes;
    // A vector holds a lane's part of eight columns.
    const int vectors = cols / 8;
    const int senders = block_.cluster_slices - 1;
    const int inbox = shared::kStages + (warp_ >> log2_slices(block_)) * senders * kWarpBytes +
                      lane_id() * kVectorBytes;

    if (owns_rows() && lane_id() == 0) {
      received().arrive_expecting(has_results ? senders * kBands * vectors * kRowBytes : 0);
    }
    __syncwarp();
    if (lane_id() <= senders) stages_free().arrive_in_block(rank_at(lane_id()));
    // Every warp waits, since a block must outlive the arrivals at its barriers.
    stages_free().wait(0);
    if (!has_results) return;

    if (!owns_rows()) {
      const uint32_t to = shared_at(inbox + (distance() - 1) * kWarpBytes);
#pragma unroll
      for (int i = 0; i < kBands * kPerBand; ++i) {
        if (i % kPerBand >= vectors) continue;
        const auto at = [&](int j) { return sums[i / kPerBand][i % kPerBand * 4 + j]; };
        ptx::store_in_block(rank_at(distance()), to + i * kRowBytes,
                            float4{at(0), at(1), at(2), at(3)}, received());
      }
      return;
    }
    received().wait(0);
#pragma unroll 1
    for (int from = inbox; from < inbox + senders * kWarpBytes; from += kWarpBytes) {
#pragma unroll
      for (int i = 0; i < kBands * kPerBand; ++i) {
        if (i % kPerBand >= vectors) continue;
        const auto other = shared_value<Vector<float>>(from + i * kRowBytes).unpack();
#pragma unroll
        for (int j = 0; j < 4; ++j) sums[i / kPerBand][i % kPerBand * 4 + j] += other[j];
      }
    }
  }

 private:
  // No block of the tile still reads its stages, so they can take the sums.
  TX_DEVICE static ptx::Mbarrier stages_free() { return {shared_at(shared::kSliceBarriers)}; }
  TX_DEVICE static ptx::Mbarrier received() {
    return {shared_at(shared::kSliceBarriers + shared::kBarrierBytes)};
  }

  TX_DEVICE static int log2_slices(const BlockParams& block) {
    return __popc(block.cluster_slices - 1);
  }

  // The XOR of this block's slice and the owner's.
  TX_DEVICE int distance() const {
    return (block_.cluster.index_of(blockIdx.x) ^ warp_) & (block_.cluster_slices - 1);
  }

  TX_DEVICE int rank_at(int distance) const {
    return block_.launched_rank(blockIdx.x) ^ distance * block_.cluster.size();
  }

  const BlockParams& block_;
  int warp_;
};

}  // namespace torch_ext::gemm::hopper
