// The ring of shared-memory stages between the producer and the consumers.
#pragma once

#include "kernels/core/ptx/copy.cuh"
#include "kernels/gemm/hopper/params.h"

namespace torch_ext::gemm::hopper {

extern __shared__ __align__(1024) char shared_memory[];

TX_DEVICE uint32_t shared_at(int offset) { return ptx::shared_address(shared_memory) + offset; }

template <class T>
TX_DEVICE T& shared_value(int offset) {
  return *reinterpret_cast<T*>(shared_memory + offset);
}

// Rows are 128 bytes, and the swizzle XORs the index of a 16-byte chunk with the row, modulo 8.
TX_DEVICE unsigned swizzled(unsigned row, unsigned byte) {
  return row * kBlockKBytes + (byte ^ row % 8 * kVectorBytes);
}

// Where a value lies in an M-major operand of 32 bits, which comes in square boxes.
TX_DEVICE unsigned m_major_offset(unsigned row, unsigned k) {
  constexpr int kSide = block_k(Math::Fp32);
  return row / kSide * kSide * kBlockKBytes + swizzled(k, row % kSide * sizeof(float));
}

// Where a value lies in an a that shifts.
TX_DEVICE int shifted_offset(const Shifts& shifts, Math math, bool k_major, unsigned row,
                             unsigned k) {
  const unsigned line = k_major ? row : k;
  const int phase = line % phases_of(math);
  return phase * phase_bytes(k_major, math) +
         line / phases_of(math) * shifted_line_bytes(k_major, math) +
         traits_of(math).bytes() * (shifts.of(phase, math) + (k_major ? k : row));
}

// Of the 64 rows of a wgmma, a thread holds this one and the eighth after it.
TX_DEVICE int first_row_of_thread() {
  return threadIdx.x % kWarpgroupSize / kWarpSize * 16 + lane_id() / 4;
}

// A reader's position in the ring.
class Pipeline {
 public:
  // Called by whole warps. The shuffle keeps the address in a register: the compiler would rather
  // derive it from a slow special register in every turn of the main loop.
  TX_DEVICE Pipeline(const BlockParams& block, bool may_have_slices)
      : block_(block),
        base_(from_lane_0(shared_at(0))),
        releases_(lane_id() < block.cluster.size()),
        peer_((may_have_slices ? block.launched_rank(blockIdx.x) : 0) ^ lane_id()) {}

  // Called by one thread in each of `count` warps, since a warp sets up one barrier at a time.
  TX_DEVICE void set_up(int index, int count, bool converts) const {
#pragma unroll 1
    for (int stage = index; stage < block_.stages.value(); stage += count) {
      full(stage).init(block_.loading_threads);
      if (converts) converted(stage).init(kConverterWarps * marking_lanes());
      empty(stage).init(block_.warps_per_tile() * block_.cluster.size());
    }
    if (index < kConsumers) turn(index).init(kWarpgroupWarps);
  }

  TX_DEVICE int stage() const { return stage_; }
  TX_DEVICE uint32_t stages_address() const { return base_ + shared::kStages; }
  TX_DEVICE int stage_offset() const { return stage_ * block_.stage_bytes; }

  TX_DEVICE void advance() {
    if (++stage_ == block_.stages.value()) {
      stage_ = 0;
      parity_ ^= 1;
    }
  }

  // Passes the stages that the other ping-pong consumer reads.
  TX_DEVICE void skip(int count) {
    stage_ += count;
    const int laps = stage_ / block_.stages;
    parity_ ^= laps & 1;
    stage_ -= laps * block_.stages.value();
  }

  TX_DEVICE void wait_until_full() const { full(stage_).wait(parity_); }

  // Called by each converter warp.
  TX_DEVICE void mark_converted() const {
    if (lane_id() < marking_lanes()) converted(stage_).arrive();
  }

  TX_DEVICE void wait_until_converted() const { converted(stage_).wait(parity_); }

  // Called by each reading warp. The cluster's other producers write here too, so all are told.
  TX_DEVICE void release(int stage) const {
    if (releases_) empty(stage).arrive_in_block(peer_);
  }

  // Ping-pong consumers enter the main loop in turn. Without that order, one could wait on a
  // stage two laps ahead, whose parity looks like the current one.
  TX_DEVICE void take_turn(int consumer, unsigned turns_taken) const {
    // Consumer 0 starts on parity 1, which a fresh barrier lets through.
    turn(consumer).wait((turns_taken + consumer + 1) % 2);
  }

  // The second of two cooperative consumers waits for the first on some tiles only.
  TX_DEVICE void follow_first_consumer() { take_turn(1, turns_taken_++); }

  // Consumers that shift take the tensor cores in turn for each k block. Otherwise both would read
  // their a at the same moment, and leave them idle.
  TX_DEVICE void take_next_turn(int consumer) { take_turn(consumer, turns_taken_++); }

  TX_DEVICE void pass_turn(int consumer) const {
    if (lane_id() == 0) turn(1 - consumer).arrive();
  }

 private:
  friend class StageWriter;

  // A cluster's sum reuses the stages, and racecheck orders only the stores of a lane that arrives.
  TX_DEVICE int marking_lanes() const { return block_.cluster_slices > 1 ? kWarpSize : 1; }

  TX_DEVICE ptx::Mbarrier barrier(int index) const {
    return {base_ + shared::kStageBarriers + index * shared::kBarrierBytes};
  }
  TX_DEVICE ptx::Mbarrier full(int stage) const { return barrier(stage); }
  TX_DEVICE ptx::Mbarrier empty(int stage) const { return barrier(kMaxStages + stage); }
  TX_DEVICE ptx::Mbarrier converted(int stage) const { return barrier(2 * kMaxStages + stage); }
  TX_DEVICE ptx::Mbarrier turn(int consumer) const { return barrier(3 * kMaxStages + consumer); }

  const BlockParams& block_;
  uint32_t base_;
  bool releases_;
  // The block that this lane tells. Without slices it takes no register.
  int peer_;
  int stage_ = 0;
  int parity_ = 0;
  unsigned turns_taken_ = 0;
};

// A loader's position in the ring. Its loop limits every small tile, so it only ever adds.
class StageWriter {
 public:
  TX_DEVICE explicit StageWriter(const Pipeline& pipeline) : pipeline_(pipeline) { start_lap(); }

  TX_DEVICE uint32_t address() const { return address_; }

  // Waits until the stage is free in every block of the cluster; returns the barrier to fill.
  TX_DEVICE ptx::Mbarrier acquire(int bytes) const {
    wait_until_empty();
    full_.arrive_expecting(bytes);
    return full_;
  }

  TX_DEVICE void advance() {
    full_.address += shared::kBarrierBytes;
    address_ += pipeline_.block_.stage_bytes;
    if (--left_in_lap_ > 0) return;
    parity_ ^= 1;
    start_lap();
  }

  // By a whole warp: copy(the stage's address) starts asynchronous copies.
  template <class Copy>
  TX_DEVICE void fill_by_copies(Copy copy) {
    wait_until_empty();
    copy(address_);
    ptx::arrive_after_copies(full_);
    advance();
  }

  // A block must outlive the other blocks' arrivals at its barriers. A cluster barrier is no proof
  // that they have landed; the end of each stage's last phase is.
  TX_DEVICE void drain() {
#pragma unroll 1
    for (int i = 0; i < pipeline_.block_.stages.value(); ++i, advance()) wait_until_empty();
  }

 private:
  TX_DEVICE void start_lap() {
    full_ = pipeline_.full(0);
    address_ = pipeline_.stages_address();
    left_in_lap_ = pipeline_.block_.stages.value();
  }

  TX_DEVICE void wait_until_empty() const {
    const uint32_t distance = pipeline_.empty(0).address - pipeline_.full(0).address;
    ptx::Mbarrier{full_.address + distance}.wait(parity_);
  }

  const Pipeline& pipeline_;
  ptx::Mbarrier full_;
  uint32_t address_;
  int left_in_lap_;
  // A fresh barrier lets the first lap through.
  int parity_ = 1;
};

}  // namespace torch_ext::gemm::hopper
