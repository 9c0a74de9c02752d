// The main loop for fp32: six bf16 products, added up outside the tensor cores.
#pragma once

#include "kernels/gemm/hopper/k_loop.cuh"
#include "kernels/gemm/hopper/wide_box.cuh"

namespace torch_ext::gemm::hopper {

// A thread's pieces of a, for one k block: [2 * chunk + half][piece], where the two halves are
// rows 8 apart.
using PiecesOfA = Fragment<Fragment<uint32_t, kPieces>, 8>;

// `row` is the thread's first, within the tile.
template <bool kShifts>
TX_DEVICE PiecesOfA load_pieces(const BlockParams& block, int stage, unsigned row) {
  const auto k_of = [](int i) -> unsigned { return first_k_of(i / 2, lane_id() % 4); };
  const auto one_by_one = [&](bool k_major) {
    return make_fragment<8>([&](int i) {
      const auto value = [&](unsigned k) {
        const unsigned own = row + i % 2 * 8;
        return shared_value<float>(
            stage + (kShifts ? shifted_offset(block.shifts, Math::Fp32, k_major, own, k)
                             : m_major_offset(own, k)));
      };
      return float2{value(k_of(i)), value(k_of(i) + 1)};
    });
  };
  Fragment<float2, 8> pairs;
  if (!block.a_k_major) {
    pairs = one_by_one(false);
  } else if constexpr (kShifts) {
    pairs = one_by_one(true);
  } else {
    pairs = make_fragment<8>([&](int i) {
      return shared_value<float2>(stage + swizzled(row, k_of(i) * sizeof(float)) +
                                  i % 2 * 8 * kBlockKBytes);
    });
  }
  return make_fragment<8>([&](int i) { return pieces_of_pair(pairs[i].x, pairs[i].y); });
}

// Tensor cores truncate at each step. So each k block starts from zero, takes its smallest products
// first, and is then added to the total with ordinary rounding.
template <bool kShifts, int kSize>
TX_DEVICE void multiply_pieces(Fragment<float, kSize>& total, const BlockParams& block,
                               Pipeline& pipeline, int first_row, int k_blocks,
                               const Turn<0>& turn) {
  // The pieces of a and of b. The three other products are below the last place of fp32.
  constexpr int kProducts[][2] = {{2, 0}, {0, 2}, {1, 1}, {1, 0}, {0, 1}, {0, 0}};
  const uint32_t b = pipeline.stages_address() + block.b_offset;
  const uint64_t first_leading = ptx::wgmma_descriptor(b, 0);
  const uint64_t first_last = ptx::wgmma_plain_descriptor(
      b + 2 * kSize * kBlockKBytes, kLastPieceChunkBytes, kLastPieceGroupBytes);
  const int row = first_row + first_row_of_thread();
  total = {};
#pragma unroll 1
  do {
    pipeline.wait_until_full();
    PiecesOfA a = load_pieces<kShifts>(block, shared::kStages + pipeline.stage_offset(), row);
#pragma unroll
    for (int i = 0; i < 8; ++i) ptx::pin_registers(a[i]);
    const uint64_t leading = ptx::advance_descriptor(first_leading, pipeline.stage_offset());
    const uint64_t last = ptx::advance_descriptor(first_last, pipeline.stage_offset());
    pipeline.wait_until_converted();
    Fragment<float, kSize> sum;
    if (kShifts) pipeline.take_next_turn(first_row / kMmaRows);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < 12; ++i) {
      const int of_a = kProducts[i / 2][0];
      const int of_b = kProducts[i / 2][1];
      const int chunk = i % 2 * 2;
      // Descriptors count in units of 16 bytes.
      ptx::wgmma<TypeOf<traits_of(Math::Fp32).multiplied>>(
          sum, make_fragment<4>([&](int j) { return a[2 * chunk + j][of_a]; }),
          of_b == 2 ? last + chunk * kLastPieceChunkBytes / 16 : leading + 4 * of_b + chunk, i > 0);
    }
    ptx::wgmma_commit();
    if (kShifts) pipeline.pass_turn(first_row / kMmaRows);
    if (k_blocks == 1) turn.pass();
    ptx::wgmma_wait<0>();
    pipeline.release(pipeline.stage());
    pipeline.advance();
    ptx::pin_registers(sum);
    total = add(total, sum);
  } while (--k_blocks > 0);
}

template <int kRows, int kCols, bool kShifts = false>
struct Fp32Loop {
  static constexpr Math kMath = Math::Fp32;
  static constexpr ConsumerShape kShape{kRows, kCols};
  static constexpr int kProducerRegisters = 72;
  static constexpr int kLag = 0;

  TX_DEVICE static void convert(const BlockParams& block, int b, int box) {
    const int last_pieces = b + kCols * kBlockKBytes + box * WideBox::kBytes / 2;
    WideBox(b + box * WideBox::kBytes).break_into_pieces(block.b_k_major, last_pieces);
  }

  template <class... Args>
  TX_DEVICE static void multiply(Accumulators<kRows, kCols>& accumulators, Args&&... args) {
    static_assert(kRows == kMmaRows);
    multiply_pieces<kShifts>(accumulators[0], args...);
  }
};

}  // namespace torch_ext::gemm::hopper
