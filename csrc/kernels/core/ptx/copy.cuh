// Asynchronous copies between global and shared memory, and matrix moves to and from registers.
#pragma once

#include <cuda.h>

#include "kernels/core/fragment.cuh"
#include "kernels/core/ptx/barrier.cuh"

namespace torch_ext::ptx {

// The corner of a box in a four-dimensional tensor map; x is the contiguous dimension.
struct BoxCorner {
  int x, y, z, w;
};

TX_DEVICE void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

TX_DEVICE void tma_load(uint32_t to, const CUtensorMap& map, BoxCorner at, Mbarrier done) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(done.address)
      : "memory");
}

// Writes the box, and signals the barrier, at the same offsets in the cluster's `blocks`, a mask.
TX_DEVICE void tma_multicast(uint32_t to, const CUtensorMap& map, BoxCorner at, Mbarrier done,
                             uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(done.address), "h"(blocks)
      : "memory");
}

// Each store is a group of its own, for tma_wait_for_reads.
TX_DEVICE void tma_store(const CUtensorMap& map, BoxCorner at, uint32_t from) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(from)
      : "memory");
}

// Returns once all but this thread's last kPending stores have read their shared memory.
template <int kPending>
TX_DEVICE void tma_wait_for_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Makes this thread's writes to shared memory visible to the copy engine.
TX_DEVICE void fence_for_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

TX_DEVICE void copy_vector_async(uint32_t to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

// Reads only the first `bytes` of the vector, and fills up with zeros.
TX_DEVICE void copy_bytes_async(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
               : "memory");
}

TX_DEVICE void copy_vector_or_zeros(uint32_t to, const void* from, bool reads) {
  asm volatile(
      "{ .reg .pred ignores; setp.eq.s32 ignores, %2, 0;"
      "  cp.async.cg.shared.global [%0], [%1], 16, ignores; }" ::"r"(to),
      "l"(from), "r"(int{reads})
      : "memory");
}

// A zero unless it `reads`.
TX_DEVICE void copy_word_if(bool condition, uint32_t to, const void* from, bool reads) {
  asm volatile(
      "{ .reg .pred runs; setp.ne.s32 runs, %3, 0;"
      "  @runs cp.async.ca.shared.global [%0], [%1], 4, %2; }" ::"r"(to),
      "l"(from), "r"(reads ? 4 : 0), "r"(int{condition})
      : "memory");
}

// One of the barrier's arrivals, made once this thread's copies so far have landed.
TX_DEVICE void arrive_after_copies(Mbarrier barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier.address)
               : "memory");
}

TX_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
TX_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Unlike a plain load, it stays in its place and in one piece.
template <int kSize>
TX_DEVICE Fragment<float, kSize> load_shared(uint32_t from) {
  Fragment<float, kSize> x;
  if constexpr (kSize == 1) {
    asm volatile("ld.shared.f32 %0, [%1];" : "=f"(x[0]) : "r"(from) : "memory");
  } else {
    static_assert(kSize == 4);
    asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(x[0]), "=f"(x[1]), "=f"(x[2]), "=f"(x[3])
                 : "r"(from)
                 : "memory");
  }
  return x;
}

// Four 8x8 matrices of 16-bit values; lane i gives the address of row i % 8 of matrix i / 8.
TX_DEVICE void store_matrices(uint32_t row, const uint32_t (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

TX_DEVICE void store_transposed_matrices(uint32_t row, const uint32_t (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

TX_DEVICE void load_matrices(uint32_t row, uint32_t (&pairs)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(row)
               : "memory");
}

TX_DEVICE void load_transposed_matrices(uint32_t row, uint32_t (&pairs)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(row)
               : "memory");
}

}  // namespace torch_ext::ptx
