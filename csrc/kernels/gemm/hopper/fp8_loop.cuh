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
                                 Pipeline& pipeline, Args&&... args) {
    using enum DType;
    bool by_column = block.fp8.column_scales == ColumnScales::ForEachKBlock;
    if (block.fp8.shares) {
      pipeline.wait_until_full();
      const uint32_t of_b =
          pipeline.stages_address() + pipeline.stage_offset() + block.fp8.scales[1].stage_offset;
      by_column =
          __any_sync(kAllLanes, ptx::load_shared<1>(of_b + kSharedMark * sizeof(float))[0] != 0);
    }
    const auto with = [&](auto kinds) {
      if (all_scales_come_last(block.fp8)) {
        multiply_as<Scaling::Last>(kinds, total, block, pipeline, args...);
      } else if (by_column) {
        multiply_as<Scaling::ByColumn>(kinds, total, block, pipeline, args...);
      } else {
        multiply_as<Scaling::ByRun>(kinds, total, block, pipeline, args...);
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

 protected:
  // How a k block's sums are scaled. The power limit makes each step that is spared count.
  enum class Scaling : uint8_t { Last, ByRun, ByColumn };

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

  // Unrolling gains up to 4%, where the registers allow it. Training has only e4m3.
  template <Scaling kScaling, class Kinds>
  static constexpr int kUnrolled =
      std::is_same_v<Kinds, ptx::Fp8Kinds<DType::Fp8E4M3, DType::Fp8E4M3>> &&
              (kScaling == Scaling::Last || (kScaling == Scaling::ByRun && kPartsPerBand == 1))
          ? (kScaling == Scaling::ByRun && kWidth > kScaleBlock ? 2 : 4)
          : 1;

  // `of_a` is the thread's first.
  template <Scaling kScaling>
  TX_DEVICE static BlockScales read_scales(uint32_t of_a, uint32_t of_b, bool columns_wait) {
    constexpr int kStep = kScaling == Scaling::ByColumn ? kRun : kRun / kSharedScaleCols;
    const auto at = [](uint32_t first, int i) {
      return ptx::load_shared<1>(first + i * sizeof(float))[0];
    };
    return {
        make_fragment<2 * kBands>([&](int i) { return at(of_a, i / 2 * kMmaRows + i % 2 * 8); }),
        make_fragment<kCols / kRun>([&](int run) {
          const float own = at(of_b, run * kStep);
          return columns_wait ? 1 : own;
        })};
  }

  // Whether a column's scale may not be that of its run. All lanes have the same answer.
  TX_DEVICE static bool columns_differ(const Fp8Params& params, const BlockScales& scales) {
    int signs = params.shares ? 0 : -1;
#pragma unroll
    for (int run = 0; run < kCols / kRun; ++run) signs |= __float_as_int(scales.of_runs[run]);
    return __any_sync(kAllLanes, signs < 0);
  }

  TX_DEVICE static uint32_t first_own_scale(uint32_t scales) {
    return scales + late_lane() % 4 * 4 * sizeof(float);
  }

  // Of the 8 accumulators from `first` on, counted from a band's start.
  TX_DEVICE static Square own_column_scales(uint32_t first_own, int first) {
    const auto four = ptx::load_shared<4>(first_own + 2 * first * sizeof(float));
    return make_fragment<kSquareSize>([&](int i) { return four[i / 4 * 2 + i % 2]; });
  }

  template <Scaling kScaling>
  TX_DEVICE static void add_part(Accumulators<kRows, kCols>& total, int part, Sums& sums,
                                 const BlockScales& scales, uint32_t b_scales) {
    constexpr bool kOwnColumns = kScaling == Scaling::ByColumn;
    const int band = part / kPartsPerBand;
    const int start = part % kPartsPerBand * kWidth / 2;
    const uint32_t first_own = kOwnColumns ? first_own_scale(b_scales) : 0;
    ptx::pin_registers(sums);
#pragma unroll
    for (int first = 0; first < kWidth / 2; first += kSquareSize) {
      const Square own = kOwnColumns ? own_column_scales(first_own, start + first) : Square{};
#pragma unroll
      for (int i = 0; i < kSquareSize; ++i) {
        const float of_col = kOwnColumns ? own[i] : scales.of_runs[2 * (start + first) / kRun];
        float& x = total[band][start + first + i];
        x = kScaling == Scaling::Last
                ? x + sums[first + i]
                : fmaf(sums[first + i], scales.of_rows[2 * band + i / 2 % 2] * of_col, x);
        asm volatile("" : "+f"(x));  // Before the next wgmma takes the sums' registers.
      }
    }
  }

  template <Scaling kScaling, class Kinds>
  TX_DEVICE static void multiply_as(Kinds kinds, Accumulators<kRows, kCols>& total,
                                    const BlockParams& block, Pipeline& pipeline, int first_row,
                                    int k_blocks, const Turn<kLag>& turn) {
    const uint32_t stages = pipeline.stages_address();
    const uint64_t first_a = ptx::wgmma_descriptor(stages + first_row * kBlockKBytes, 0);
    const uint64_t first_b = ptx::wgmma_descriptor(stages + block.b_offset, 0);
    const uint32_t first_a_scales = stages + block.fp8.scales[0].stage_offset +
                                    (first_row + opaque(first_row_of_thread())) * sizeof(float);
    const bool columns_wait =
        kScaling != Scaling::ByColumn && block.fp8.column_scales == ColumnScales::OnceForAllK;
    const auto b_scales = [&] {
      return stages + block.fp8.scales[1].stage_offset + pipeline.stage_offset();
    };
    const auto enter_stage = [&] {
      pipeline.wait_until_full();
      if constexpr (kScaling == Scaling::Last) return BlockScales{};
      return read_scales<kScaling>(first_a_scales + pipeline.stage_offset(), b_scales(),
                                   columns_wait);
    };
    const auto release = [&](int stage) {
      __syncwarp();  // One lane speaks for all that have read the stage.
      pipeline.release(stage);
    };

    Sums sums;
    total = {};
    BlockScales next = enter_stage();
    const auto multiply_k_block = [&](bool is_last) {
      const BlockScales scales = next;
      const bool differ = kScaling == Scaling::ByColumn && columns_differ(block.fp8, scales);
      const int stage = pipeline.stage();
      const uint32_t column_scales = b_scales();
      const uint64_t a = ptx::advance_descriptor(first_a, pipeline.stage_offset());
      const uint64_t b = ptx::advance_descriptor(first_b, pipeline.stage_offset());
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
        const bool releases = part == kParts - 1 && !is_last;
        if (differ) {
          add_part<kScaling>(total, part, sums, scales, column_scales);
          if (releases) release(stage);
        } else {
          if (releases) release(stage);
          add_part<std::min(kScaling, Scaling::ByRun)>(total, part, sums, scales, column_scales);
        }
      }
    };
    int left = k_blocks;
    if constexpr (constexpr int kCount = kUnrolled<kScaling, Kinds>; kCount > 1) {
#pragma unroll 1
      while (left >= kCount) {
        left -= kCount;
#pragma unroll
        for (int i = 1; i <= kCount; ++i) multiply_k_block(i == kCount && left == 0);
      }
#pragma unroll 1
      while (left > 0) multiply_k_block(--left == 0);
    } else {
#pragma unroll 1
      do {
        multiply_k_block(--left == 0);
      } while (left > 0);
    }
    turn.pass();
    if constexpr (kScaling == Scaling::Last) {
      scale_runs(total, read_scales<kScaling>(first_a_scales + pipeline.stage_offset(), b_scales(),
                                              columns_wait));
    } else {
      move_to_other_registers(total);
    }
    if (columns_wait) scale_columns(total, b_scales());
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

  TX_DEVICE static void scale_runs(Accumulators<kRows, kCols>& total, const BlockScales& scales) {
#pragma unroll
    for (int i = 0; i < kBands * kCols / 2; ++i) {
      const int band = i / (kCols / 2), own = i % (kCols / 2);
      total[band][own] *= scales.of_rows[2 * band + own / 2 % 2] * scales.of_runs[2 * own / kRun];
    }
  }

  TX_DEVICE static void scale_columns(Accumulators<kRows, kCols>& total, uint32_t scales) {
    const uint32_t first_own = first_own_scale(scales);
#pragma unroll
    for (int first = 0; first < kCols / 2; first += kSquareSize) {
      const Square own = own_column_scales(first_own, first);
#pragma unroll
      for (int i = 0; i < kBands * kSquareSize; ++i) {
        total[i / kSquareSize][first + i % kSquareSize] *= own[i % kSquareSize];
      }
    }
  }
};

// Only for e4m3, with a scale for each block of b. It spares the build the other loops.
template <int kRows, int kCols>
struct BlockFp8Loop : Fp8Loop<kRows, kCols> {
  template <class... Args>
  TX_DEVICE static void multiply(Args&&... args) {
    using Loop = Fp8Loop<kRows, kCols>;
    Loop::template multiply_as<Loop::Scaling::ByRun>(
        ptx::Fp8Kinds<DType::Fp8E4M3, DType::Fp8E4M3>{}, args...);
  }
};

}  // namespace torch_ext::gemm::hopper
