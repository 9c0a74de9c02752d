// The order in which the two consumers use the tensor cores, so that one has work for them while
// the other is in its epilogue.
#pragma once

#include "kernels/gemm/hopper/pipeline.cuh"

namespace torch_ext::gemm::hopper {

// A consumer's turn over one tile. Ping-pong consumers run their main loops one after the
// other. Of cooperative ones, the second holds back up to kLag k blocks until the first is done.
template <int kLag>
class Turn {
 public:
  TX_DEVICE Turn(const BlockParams& block, Pipeline& pipeline, int consumer, unsigned tiles_before,
                 int k_blocks)
      : pipeline_(pipeline), consumer_(consumer), passes_(block.pingpong) {
    if (block.pingpong) {
      pipeline.take_turn(consumer, tiles_before / kConsumers);
    } else if (kLag > 0 && k_blocks > block.lags_after) {
      passes_ = consumer == 0;
      // The second still holds the stage before, and the first needs all the others.
      if (consumer == 1) first_held_back_ = k_blocks - min(kLag, block.stages.value() - 1);
    }
  }

  TX_DEVICE void wait_before(int k_block) const {
    if (kLag > 0 && k_block == first_held_back_) pipeline_.follow_first_consumer();
  }

  // Once the last wgmma is issued.
  TX_DEVICE void pass() const {
    if (passes_) pipeline_.pass_turn(consumer_);
  }

 private:
  Pipeline& pipeline_;
  int consumer_;
  bool passes_;
  int first_held_back_ = -1;
};

}  // namespace torch_ext::gemm::hopper
