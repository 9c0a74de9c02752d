// The ring in shared memory through which the scheduling thread publishes tiles to the other roles.
#pragma once

#include "kernels/gemm/hopper/pipeline.cuh"

namespace torch_ext::gemm::hopper {

// One thread's position in the ring.
class TileRing {
 public:
  // Called by one thread of each consumer warp.
  TX_DEVICE static void set_up(const BlockParams& block, int consumer_warp) {
    static_assert(kRingTiles == kConsumerWarps);
    const int converters = block.converted_boxes > 0 ? kConverterWarps : 0;
    published(consumer_warp).init(1);
    if (consumer_warp == 0) published(0).arrive();
    released(consumer_warp).init(kConsumerWarps + converters + block.loaders);
  }

  // The block's first barrier publishes it.
  TX_DEVICE static void put_first(const WorkTile& tile) { TileRing().current() = tile; }

  // The tile that this thread then waits for, as any reader does.
  TX_DEVICE void publish(const WorkTile& tile) const {
    released(slot()).wait(parity() ^ 1);
    current() = tile;
    published(slot()).arrive();
  }

  // It stays valid until it is released, so a reader need not hold it in registers.
  TX_DEVICE const WorkTile& wait() const {
    published(slot()).wait(parity());
    return current();
  }

  TX_DEVICE void release_by_thread() {
    released(slot()).arrive();
    ++count_;
  }

  TX_DEVICE void release_by_warp() {
    __syncwarp();
    if (ptx::elect_one()) released(slot()).arrive();
    ++count_;
  }

  // Of the tiles so far.
  TX_DEVICE unsigned count() const { return count_; }

 private:
  TX_DEVICE static ptx::Mbarrier published(int slot) {
    return {shared_at(shared::kRingBarriers + slot * shared::kBarrierBytes)};
  }
  TX_DEVICE static ptx::Mbarrier released(int slot) { return published(kRingTiles + slot); }

  TX_DEVICE int slot() const { return count_ % kRingTiles; }
  TX_DEVICE int parity() const { return count_ / kRingTiles % 2; }
  TX_DEVICE WorkTile& current() const {
    return shared_value<WorkTile>(shared::kRing + slot() * sizeof(WorkTile));
  }

  unsigned count_ = 0;
};

}  // namespace torch_ext::gemm::hopper
