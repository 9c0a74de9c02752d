// The ways in which the tensor cores multiply.
#pragma once

#include "kernels/core/matrix.h"

namespace torch_ext::gemm {

// Tf32 rounds fp32 values. Fp32 keeps them whole, as three bf16 pieces. Fp8 is of either kind.
enum class Math : uint8_t { Fp16, Bf16, Tf32, Fp32, Fp8 };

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
  // Of one consumer: converting takes registers, and pieces and FP8 need further accumulators.
  int max_accumulators;

  TX_HOST_DEVICE constexpr int bytes() const { return size_of(stored); }
  TX_HOST_DEVICE constexpr int block_k() const { return kBlockKBytes / bytes(); }
  // Each stage then also holds the operands' scales, which a producer warp copies.
  TX_HOST_DEVICE constexpr bool has_scales() const { return is_fp8(stored); }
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
    case Math::Fp8:
      return {Fp8E4M3, Fp8E4M3, 1, false, 128 * 128};
    default:
      return {Float, BFloat16, 3, true, 64 * 128};
  }
}

TX_HOST_DEVICE constexpr int block_k(Math math) { return traits_of(math).block_k(); }

// A scale of an FP8 operand holds for one k block or for all, and for 1, so many or all rows.
inline constexpr int kScaleBlock = block_k(Math::Fp8);

struct Scales {
  // Of fp32 values, indexed as the operand is, with k blocks for columns.
  MatrixView view;
  // Whether its rows stand for blocks of rows, which only b's may. Else their stride is 0 or 1.
  bool by_blocks = false;
  // The rows of a block have equal scales, unless those are all negative.
  bool shares = false;

  bool differ_by_row() const { return view.stride.row != 0 && !by_blocks; }
};

}  // namespace torch_ext::gemm
