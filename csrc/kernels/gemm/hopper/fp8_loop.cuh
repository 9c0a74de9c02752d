// The main loop for FP8. Tensor cores add such products in about 14 bits, so each k block starts
// from zero, and is then scaled and added to the total in fp32. While one consumer adds, the other
// has the tensor cores.
#pragma once

#include "kernels/gemm/hopper/k_loop.cuh"
#include "kernels/gemm/hopper/scale_copier.cuh"
#include "kernels/gemm/hopper/staging.cuh"

#ifndef TX_FP8_LAG
#define TX_FP8_LAG 0
#endif

namespace torch_ext::gemm::hopper {

template <int kRows, int kCols>
struct Fp8Loop {
  static constexpr Math kMath = Math::Fp8;
  static constexpr ConsumerShape kShape{kRows, kCols};
  static constexpr int kProducerRegisters = 40;
  static constexpr int kLag = TX_FP8_LAG;
  template <bool kGrouped>
  using Copier = ScaleCopier<kGrouped>;

  template <class... Args>
  TX_DEVICE static void multiply(Accumulators<kRows, kCols>& total, const BlockParams& block,
                                 Args&&... args) {
    using enum DType;
    const auto with = [&](auto kinds) {
      if (block.fp8.column_scales == ColumnScales::ForEachKBlock) {
        multiply_as<true>(kinds, total, block, args...);
      } else {
        multiply_as<false>(kinds, total, block, args...);
      }
    };
    const auto [a, b] = block.fp8.kinds;
    if (a == Fp8E4M3) {
      b == Fp8E4M3 ? with(ptx::Fp8Kinds<Fp8E4M3, Fp8E4M3>{})
                   : with(ptx::Fp8Kinds<Fp8E4M3, Fp8E5M2>{});
    } else {
      b == Fp8E4M3 ? with(ptx::Fp8Kinds<Fp8E5M2, Fp8E4M3>{})
                   : with(ptx::Fp8Kinds<Fp8E5M2, Fp8E5M2>{});
    }
  }

 private:
  // A k block is multiplied in parts of one band by kWidth, whose sums fit beside the total.
  static constexpr int kWidth = kCols <= 192 ? kCols : kCols / 2;
  static constexpr int kPartsPerBand = kCols / kWidth;
  static constexpr int kBands = kRows / kMmaRows;
  static constexpr int kParts = kBands * kPartsPerBand;
  static constexpr int kSize = kWidth / 2;
  // Of a part's own column scales, so many are loaded before they are needed.
  static constexpr int kSquaresAhead = 3;
  // So many columns from the tile's first on never cross a block of scales.
  static constexpr int kRun = kCols % kScaleBlock == 0 ? kScaleBlock : kSharedScaleCols;

  // Of the 8 accumulators from `first` on, counted from a band's start.
  TX_DEVICE static Square own_column_scales(uint32_t scales, int first) {
    const auto four = ptx::load_shared<4>(scales + (2 * first + lane_id() % 4 * 4) * sizeof(float));
    return make_fragment<kSquareSize>([&](int i) { return four[i / 4 * 2 + i % 2]; });
  }

  template <bool kOwnColumns, class Kinds>
  TX_DEVICE static void multiply_as(Kinds kinds, Accumulators<kRows, kCols>& total,
                                    const BlockParams& block, Pipeline& pipeline, int first_row,
                                    int k_blocks, const Turn<kLag>& turn) {
    const uint32_t stages = pipeline.stages_address();
    const uint64_t first_a = ptx::wgmma_descriptor(stages + first_row * kBlockKBytes, 0);
    const uint64_t first_b = ptx::wgmma_descriptor(stages + block.b_offset, 0);
    const uint32_t first_a_scales = stages + block.fp8.scales[0].stage_offset +
                                    (first_row + first_row_of_thread()) * sizeof(float);
    const auto b_scales = [&] {
      return stages + block.fp8.scales[1].stage_offset + pipeline.stage_offset();
    };
    const bool scales_last = !kOwnColumns && block.fp8.column_scales == ColumnScales::OnceForAllK;
    const auto release = [&] {
      __syncwarp();  // One lane speaks for all that have read scales.
      pipeline.release(pipeline.stage());
    };
    Fragment<float, kSize> sums;
    total = {};
#pragma unroll 1
    for (int k_block = 0;; pipeline.advance()) {
      turn.wait_before(k_block);
      const bool is_last = ++k_block == k_blocks;
      pipeline.wait_until_full();
      const uint64_t a = ptx::advance_descriptor(first_a, pipeline.stage_offset());
      const uint64_t b = ptx::advance_descriptor(first_b, pipeline.stage_offset());
      const auto of_rows = make_fragment<2 * kBands>([&](int i) {
        const int row = i / 2 * kMmaRows + i % 2 * 8;
        return ptx::load_shared<1>(first_a_scales + pipeline.stage_offset() +
                                   row * sizeof(float))[0];
      });
      const auto of_runs = make_fragment<kCols / kRun>([&](int run) {
        if (kOwnColumns) return 1.0F;
        const int place = run * kRun / kSharedScaleCols;
        const float scale = ptx::load_shared<1>(b_scales() + place * sizeof(float))[0];
        return scales_last ? 1 : scale;
      });
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const int band = part / kPartsPerBand;
        const int col = part % kPartsPerBand * kWidth;
        ptx::wgmma_fence();
        // A wgmma takes 32 bytes of k. Descriptors count in units of 16 bytes.
#pragma unroll
        for (int k = 0; k < kBlockKBytes; k += 32) {
          ptx::wgmma(kinds, sums, a + (band * kBoxBytes + k) / 16,
                     b + (col * kBlockKBytes + k) / 16, k > 0);
        }
        ptx::wgmma_commit();
        const auto load_own = [&](int square) {
          return kOwnColumns ? own_column_scales(b_scales(), col / 2 + square * kSquareSize)
                             : Square{};
        };
        auto ahead = make_fragment<kSquaresAhead>(load_own);
        ptx::wgmma_wait<0>();
        ptx::pin_registers(sums);
        if (!kOwnColumns && part == kParts - 1 && !is_last) release();
#pragma unroll
        for (int first = 0; first < kSize; first += kSquareSize) {
          const int square = first / kSquareSize;
          const Square own = ahead[square % kSquaresAhead];
          if (square + kSquaresAhead < kSize / kSquareSize) {
            ahead[square % kSquaresAhead] = load_own(square + kSquaresAhead);
          }
#pragma unroll
          for (int i = 0; i < kSquareSize; ++i) {
            const float of_col = kOwnColumns ? own[i] : of_runs[(col + 2 * first) / kRun];
            float& x = total[band][col / 2 + first + i];
            x = fmaf(sums[first + i], of_rows[2 * band + i / 2 % 2] * of_col, x);
            asm volatile("" : "+f"(x));  // Before the next wgmma takes the sums' registers.
          }
        }
      }
      if (is_last) break;
      if (kOwnColumns) release();
    }
    turn.pass();
    if (scales_last) scale_columns(total, b_scales());
    release();
    pipeline.advance();
  }

  TX_DEVICE static void scale_columns(Accumulators<kRows, kCols>& total, uint32_t scales) {
#pragma unroll
    for (int first = 0; first < kCols / 2; first += kSquareSize) {
      const Square own = own_column_scales(scales, first);
#pragma unroll
      for (int i = 0; i < kBands * kSquareSize; ++i) {
        total[i / kSquareSize][first + i % kSquareSize] *= own[i % kSquareSize];
      }
    }
  }
};

}  // namespace torch_ext::gemm::hopper
