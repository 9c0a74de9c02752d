// An fp32 value as the exact sum of three bf16 pieces, and where the pieces of a k block lie.
#pragma once

#include "kernels/core/fragment.cuh"
#include "kernels/gemm/math.h"

namespace torch_ext::gemm::hopper {

inline constexpr int kPieces = traits_of(Math::Fp32).pieces;

// Each piece of the result holds both values, as wgmma reads them.
//
// Truncation gives all pieces the value's sign, so products that overflow never cancel to NaN.
// Saturation leaves an infinity in the last piece alone. That piece meets only the other operand's
// first, which is zero only if the whole value is.
TX_DEVICE Fragment<uint32_t, kPieces> pieces_of_pair(float low, float high) {
  Fragment<uint32_t, kPieces> pieces;
#pragma unroll
  for (int i = 0; i < kPieces - 1; ++i) {
    asm("cvt.rz.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(pieces[i]) : "f"(high), "f"(low));
    low -= __uint_as_float(pieces[i] << 16);
    high -= __uint_as_float(pieces[i] & 0xffff0000);
  }
  pieces[kPieces - 1] = __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
  return pieces;
}

// wgmma sees a k block as four chunks of four pairs; this is the first k of a pair. Both operands
// use this order, which lets a warp read its part of a without bank conflicts in either layout.
TX_DEVICE constexpr int first_k_of(int chunk, int pair) {
  return 2 * (pair + 4 * (chunk ^ (pair & 2)));
}

// The first two pieces of a row of b take the place of its fp32 values, 64 bytes each. The last
// pieces follow the tile, unswizzled: for each 8 rows, four blocks of 8 rows by 16 bytes.
inline constexpr int kLastPieceChunkBytes = 128;
inline constexpr int kLastPieceGroupBytes = 4 * kLastPieceChunkBytes;

}  // namespace torch_ext::gemm::hopper
