// Hopper's synchronisation instructions. Shared memory is addressed by its 32-bit offset.
#pragma once

#include "kernels/core/common.h"

namespace torch_ext::ptx {

TX_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// True in one lane of a converged warp, and always the same lane.
TX_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

TX_DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// Barrier 0 belongs to __syncthreads.
TX_DEVICE void warpgroup_sync(int barrier) {
  asm volatile("bar.sync %0, 128;" ::"r"(barrier) : "memory");
}

// Makes initialised mbarriers visible to the cluster and to the copy engine.
TX_DEVICE void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

struct Mbarrier {
  uint32_t address;

  TX_DEVICE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals)
                 : "memory");
  }

  TX_DEVICE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }

  TX_DEVICE void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  // Arrives at this barrier's twin in block `rank` of the cluster.
  TX_DEVICE void arrive_in_block(int rank) const {
    asm volatile(
        "{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
        "  mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(address),
        "r"(rank)
        : "memory");
  }

  // Returns once the phase of this parity is over. Parity 1 of a fresh barrier counts as over.
  TX_DEVICE void wait(int parity) const {
    asm volatile(
        "{ .reg .pred over;"
        "  retry: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;"
        "  @!over bra retry; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

// Writes to the twin of `address` in block `rank` of the cluster, and counts the 4 bytes at the
// twin of `done`.
TX_DEVICE void store_in_block(int rank, uint32_t address, int value, Mbarrier done) {
  asm volatile(
      "{ .reg .b32 to, barrier;"
      "  mapa.shared::cluster.u32 to, %1, %0; mapa.shared::cluster.u32 barrier, %3, %0;"
      "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], %2, [barrier]; }" ::
          "r"(rank),
      "r"(address), "r"(value), "r"(done.address)
      : "memory");
}

// The same for 16 bytes.
TX_DEVICE void store_in_block(int rank, uint32_t address, float4 value, Mbarrier done) {
  asm volatile(
      "{ .reg .b32 to, barrier;"
      "  mapa.shared::cluster.u32 to, %1, %0; mapa.shared::cluster.u32 barrier, %2, %0;"
      "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
      "    [to], {%3, %4, %5, %6}, [barrier]; }" ::"r"(rank),
      "r"(address), "r"(done.address), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w)
      : "memory");
}

// Returns the counter's value, and raises it by one, or to 0 from `last`.
TX_DEVICE int increment_wrapping(unsigned* counter, int last) {
  int value;
  asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(value)
               : "l"(counter), "r"(last)
               : "memory");
  return value;
}

}  // namespace torch_ext::ptx
