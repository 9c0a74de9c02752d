// The main loop for FP8. Tensor cores add such products in about 14 bits, so each k block starts
// from zero, and is then scaled and added to the total in fp32. While one consumer adds, the other
// has the tensor cores.
#pragma once

#include "kernels/gemm/hopper/k_loop.cuh"
#include "kernels/gemm/hopper/scale_copier.cuh"
#include "kernels/gemm/hopper/staging.cuh"

namespace torch_ext::gemm::hopper {

template <int kRows, int kCols>
struct Fp8Loop {
  static constexpr Math kMath = Math::Fp8;
  static constexpr ConsumerShape kShape{kRows, kCols};
  static constexpr int kProducerRegisters = 40;
  static constexpr int kLag = 0;
  template <bool kGrouped>
  using Copier = ScaleCopier<kRows, kCols, kGrouped>;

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
  static constexpr int kBands = kRows / kMmaRows;
  // A k block is multiplied in parts of one band by kWidth, whose sums fit beside the total.
  static constexpr int kWidth = kCols <= 192 ? kCols : kCols / 2;
  static constexpr int kPartsPerBand = kCols / kWidth;
  static constexpr int kParts = kBands * kPartsPerBand;
  using Sums = Fragment<float, kWidth / 2>;
  // So many columns from the tile's first on never cross a block of scales.
  static constexpr int kRun = kCols % kScaleBlock == 0 ? kScaleBlock : kSharedScaleCols;

  // A thread's scales in one k block.
  struct BlockScales {
    Fragment<float, 2 * kBands> of_rows;
    Fragment<float, kCols / kRun> of_runs;
  };

  // Of the 8 accumulators from `first` on, counted from a band's start.
  TX_DEVICE static Square own_column_scales(uint32_t scales, int first) {
    const auto four = ptx::load_shared<4>(scales + (2 * first + lane_id() % 4 * 4) * sizeof(float));
    return make_fragment<kSquareSize>([&](int i) { return four[i / 4 * 2 + i % 2]; });
  }

  template <bool kOwnColumns>
  TX_DEVICE static void add_part(Accumulators<kRows, kCols>& total, int part, Sums& sums,
                                 const BlockScales& scales, uint32_t b_scales) {
    const int band = part / kPartsPerBand;
    const int start = part % kPartsPerBand * kWidth / 2;
    ptx::pin_registers(sums);
#pragma unroll
    for (int first = 0; first < kWidth / 2; first += kSquareSize) {
      const Square own = kOwnColumns ? own_column_scales(b_scales, start + first) : Square{};
#pragma unroll
      for (int i = 0; i < kSquareSize; ++i) {
        const float of_col = kOwnColumns ? own[i] : scales.of_runs[2 * (start + first) / kRun];
        float& x = total[band][start + first + i];
        x = fmaf(sums[first + i], scales.of_rows[2 * band + i / 2 % 2] * of_col, x);
        asm volatile("" : "+f"(x));  // Before the next wgmma takes the sums' registers.
      }
    }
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
    const bool scales_last = !kOwnColumns && block.fp8.column_scales == ColumnScales::OnceForAllK;
    const auto b_scales = [&] {
      return stages + block.fp8.scales[1].stage_offset + pipeline.stage_offset();
    };
    const auto enter_stage = [&] {
      pipeline.wait_until_full();
      return BlockScales{make_fragment<2 * kBands>([&](int i) {
                           const int row = i / 2 * kMmaRows + i % 2 * 8;
                           return ptx::load_shared<1>(first_a_scales + pipeline.stage_offset() +
                                                      row * sizeof(float))[0];
                         }),
                         make_fragment<kCols / kRun>([&](int run) {
                           if (kOwnColumns) return 1.0F;
                           return ptx::load_shared<1>(b_scales() + run * kRun / kSharedScaleCols *
                                                                       sizeof(float))[0];
                         })};
    };
    const auto release = [&](int stage) {
      __syncwarp();  // One lane speaks for all that have read the stage.
      pipeline.release(stage);
    };

    Sums sums;
    total = {};
    BlockScales next = enter_stage();
    int k_block = 0;
#pragma unroll 1
    do {
      BlockScales scales = next;
      scales.of_runs =
          make_fragment<kCols / kRun>([&](int i) { return scales_last ? 1 : next.of_runs[i]; });
      const int stage = pipeline.stage();
      const uint32_t column_scales = b_scales();
      const uint64_t a = ptx::advance_descriptor(first_a, pipeline.stage_offset());
      const uint64_t b = ptx::advance_descriptor(first_b, pipeline.stage_offset());
      const bool is_last = ++k_block == k_blocks;
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        ptx::wgmma_fence();
        // A wgmma takes 32 bytes of k.
#pragma unroll
        for (int byte = 0; byte < kBlockKBytes; byte += 32) {
          ptx::wgmma(
              kinds, sums, ptx::advance_descriptor(a, part / kPartsPerBand * kBoxBytes + byte),
              ptx::advance_descriptor(b, part % kPartsPerBand * kWidth * kBlockKBytes + byte),
              byte > 0);
        }
        ptx::wgmma_commit();
        if (part == kParts - 1) {
          // While that runs. The last k block enters its own stage again.
          if (!is_last) pipeline.advance();
          next = enter_stage();
        }
        ptx::wgmma_wait<0>();
        if (part == kParts - 1 && !kOwnColumns && !is_last) release(stage);
        add_part<kOwnColumns>(total, part, sums, scales, column_scales);
      }
      if (kOwnColumns && !is_last) release(stage);
    } while (k_block < k_blocks);
    turn.pass();
    move_to_other_registers(total);
    if (scales_last) scale_columns(total, b_scales());
    release(pipeline.stage());
    pipeline.advance();
  }

  // In those that the epilogue wants, the totals would share their banks with the sums, and slow
  // every addition. Only a factor of 1 that ptxas cannot see keeps the two apart.
  TX_DEVICE static void move_to_other_registers(Accumulators<kRows, kCols>& total) {
    const float one = __int_as_float(opaque(__float_as_int(1.0F)));
#pragma unroll
    for (int i = 0; i < kBands * kCols / 2; ++i) {
      float& x = total[i / (kCols / 2)][i % (kCols / 2)];
      x = __fmul_rn(x, one);
    }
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
