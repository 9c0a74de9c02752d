// The ring of shared-memory stages between the producer and the consumers.
#pragma once

#include "kernels/core/ptx/barrier.cuh"
#include "kernels/gemm/hopper/params.h"

namespace torch_ext::gemm::hopper {

extern __shared__ __align__(1024) char shared_memory[];

TX_DEVICE uint32_t shared_at(int offset) { return ptx::shared_address(shared_memory) + offset; }

// One thread's position in the ring.
class Pipeline {
 public:
  TX_DEVICE explicit Pipeline(const KernelParams& params)
      : params_(params), releases_(lane_id() < params.schedule.order.cluster_size()) {}

  // Called by one warp.
  TX_DEVICE static void init(const KernelParams& params, int lane) {
    static_assert(kMaxStages <= kWarpSize);
    const int readers = params.pingpong ? 1 : kConsumers;
    if (lane < params.stages) {
      full(lane).init(1);
      empty(lane).init(readers * kWarpgroupWarps * params.schedule.order.cluster_size());
    }
    if (lane < kConsumers) turn(lane).init(kWarpgroupWarps);
    ptx::fence_barrier_init();
  }

  TX_DEVICE int stage() const { return stage_; }
  TX_DEVICE uint32_t stage_address() const {
    return shared_at(shared::kStages) + stage_ * params_.stage_bytes;
  }

  TX_DEVICE void advance() {
    if (++stage_ == params_.stages) {
      stage_ = 0;
      parity_ ^= 1;
    }
  }

  // Passes the stages that the other ping-pong consumer reads.
  TX_DEVICE void skip(int count) {
    stage_ += count;
    parity_ ^= (stage_ / params_.stages) & 1;
    stage_ %= params_.stages;
  }

  // Waits until the stage is free in every block of the cluster; returns the barrier to fill.
  TX_DEVICE ptx::Mbarrier acquire() const {
    empty(stage_).wait(parity_ ^ 1);
    full(stage_).arrive_expecting(params_.stage_bytes);
    return full(stage_);
  }

  TX_DEVICE void wait_until_full() const { full(stage_).wait(parity_); }

  // Called by each reading warp. Both producers of a cluster write here, so both are told.
  TX_DEVICE void release(int stage) const {
    if (releases_) empty(stage).arrive_in_block(lane_id());
  }

  // Ping-pong consumers enter the main loop in turn. Without that order, one could wait on a
  // stage two laps ahead, whose parity looks like the current one.
  TX_DEVICE static ptx::Mbarrier turn(int consumer) { return barrier(2 * kMaxStages + consumer); }

 private:
  TX_DEVICE static ptx::Mbarrier barrier(int index) {
    return {shared_at(shared::kBarriers) + index * ptx::Mbarrier::kBytes};
  }
  TX_DEVICE static ptx::Mbarrier full(int stage) { return barrier(stage); }
  TX_DEVICE static ptx::Mbarrier empty(int stage) { return barrier(kMaxStages + stage); }

  const KernelParams& params_;
  bool releases_;
  int stage_ = 0;
  int parity_ = 0;
};

}  // namespace torch_ext::gemm::hopper
