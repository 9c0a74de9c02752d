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
    if (consumer_warp == 1) started().init(1);
    released(consumer_warp).init(kConsumerWarps + converters + block.loaders);
  }

  // The block's first barrier publishes it.
  TX_DEVICE static void put_first(const WorkTile& tile) { TileRing().current() = tile; }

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

  // For a whole warp. Only the lane that releases the tile reads it, and the others get the fields
  // that they use from `from_lane_0`.
  TX_DEVICE WorkTile wait_by_warp() const {
    const WorkTile& tile = wait();
    WorkTile copy{};
    if (lane_id() == 0) {
      asm volatile("" ::: "memory");
      copy = tile;
    }
    return copy;
  }

  TX_DEVICE void release_by_thread() {
    released(slot()).arrive();
    ++count_;
  }

  TX_DEVICE void release_by_warp() {
    if (lane_id() == 0) released(slot()).arrive();
    ++count_;
  }

  // For a thread that publishes and does not read.
  TX_DEVICE void pass() { ++count_; }

  // The first loader arrives here for a tile that asks for it.
  TX_DEVICE static ptx::Mbarrier started() { return published(2 * kRingTiles); }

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
