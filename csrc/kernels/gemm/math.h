// The ways in which the tensor cores multiply.
#pragma once

#include "kernels/core/common.h"

namespace torch_ext::gemm {

// Tf32 rounds fp32 values. Fp32 keeps them whole, as three bf16 pieces.
enum class Math : uint8_t { Fp16, Bf16, Tf32, Fp32 };

// A k block is one 128-byte swizzle row.
inline constexpr int kBlockKBytes = 128;

struct MathTraits {
  DType stored;
  // What wgmma reads. Float means tf32.
  DType multiplied;
  // Of each stored value.
  int pieces;
  // Whether an operand may have to be rewritten in its stage. Two producer warps then do so.
  bool converts;
  // Of one consumer: converting takes registers, and pieces need a second set of accumulators.
  int max_accumulators;

  TX_HOST_DEVICE constexpr int bytes() const { return size_of(stored); }
  TX_HOST_DEVICE constexpr int block_k() const { return kBlockKBytes / bytes(); }
};

TX_HOST_DEVICE constexpr MathTraits traits_of(Math math) {
  using enum DType;
  switch (math) {
    case Math::Fp16:
      return {Half, Half, 1, false, 128 * 192};
    case Math::Bf16:
      return {BFloat16, BFloat16, 1, false, 128 * 192};
    case Math::Tf32:
      return {Float, Float, 1, true, 64 * 256};
    default:
      return {Float, BFloat16, 3, true, 64 * 128};
  }
}

TX_HOST_DEVICE constexpr int block_k(Math math) { return traits_of(math).block_k(); }

}  // namespace torch_ext::gemm
