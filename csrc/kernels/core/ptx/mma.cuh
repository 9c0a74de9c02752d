// The matrix instructions of one warp.
#pragma once

#include "kernels/core/fragment.cuh"

namespace torch_ext::ptx {

// Of 16 rows by 8 columns. `upper` and `lower` are eight rows of a each.
template <class T, class Sum, class Word>
TX_DEVICE void mma(Fragment<Sum, 4>& d, const Fragment<Word, 2>& upper,
                   const Fragment<Word, 2>& lower, const Fragment<Word, 2>& b) {
#define TX_MMA(shape, sum, word)                                   \
  asm("mma.sync.aligned.m16n8" shape                               \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"             \
      " {%0, %1, %2, %3};"                                         \
      : "+" sum(d[0]), "+" sum(d[1]), "+" sum(d[2]), "+" sum(d[3]) \
      : word(upper[0]), word(lower[0]), word(upper[1]), word(lower[1]), word(b[0]), word(b[1]))
  if constexpr (std::is_same_v<T, __half>) {
    TX_MMA("k16.row.col.f32.f16.f16.f32", "f", "r");
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    TX_MMA("k16.row.col.f32.bf16.bf16.f32", "f", "r");
  } else {
    TX_MMA("k8.row.col.f64.f64.f64.f64", "d", "d");
  }
#undef TX_MMA
}

// Of an 8x8 matrix of 16-bit values, of which each lane holds two.
TX_DEVICE uint32_t transposed(uint32_t pair) {
  uint32_t result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(pair));
  return result;
}

}  // namespace torch_ext::ptx
