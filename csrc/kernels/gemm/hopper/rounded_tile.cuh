// A consumer's accumulators, rounded to 16 bits and then turned so that each lane holds whole
// vectors. An epilogue with many inputs and results then moves those between registers and global
// memory directly, and only the product passes through the staging buffers.
#pragma once

#include "kernels/gemm/hopper/strip_cursor.cuh"

namespace torch_ext::gemm::hopper {

template <class T, int kRows, int kCols>
class RoundedTile {
  using Cursor = StripCursor<T, kRows, kCols>;
  static constexpr int kPairsPerStrip = Strip<T>::kSquares * kSquareSize / 2;
  static constexpr int kStrips = Cursor::kBands * Cursor::kPerBand;

 public:
  TX_DEVICE RoundedTile(const Accumulators<kRows, kCols>& accumulators, const Cursor& first,
                        int consumer_warp)
      : first_(first), warp_(consumer_warp) {
    static_assert(kCols % Strip<T>::kCols == 0);
    pairs_ = make_fragment<kStrips * kPairsPerStrip>([&](int i) {
      const auto& band = accumulators[2 * i / (kCols / 2)];
      return pack_pair<T>(band[2 * i % (kCols / 2)], band[2 * i % (kCols / 2) + 1]);
    });
  }

  // `pass` is a StripPass. Its inputs are loaded one strip ahead.
  template <class Pass>
  TX_DEVICE void run(const Pass& pass) const {
    Cursor cursor = first_;
    if (!cursor) return;
    auto place = pass.place(cursor.row, cursor.col());
    auto next_inputs = pass.load(place);
#pragma unroll 1
    for (unsigned sequence = 0; cursor; ++sequence) {
      const Strip<T> strip(warp_, sequence);
      write(strip, cursor.band * Cursor::kPerBand + cursor.strip, pass.lane());
      __syncwarp();
      const auto own_place = place;
      const auto inputs = next_inputs;
      cursor.advance();
      place = pass.place(cursor.row, cursor.col());
      if (cursor) next_inputs = pass.load(place);
      pass.run(own_place, inputs, [&](int row, int col) { return strip.read_vector(row, col); });
    }
    __syncwarp();
  }

 private:
  TX_DEVICE void write(const Strip<T>& strip, int index, int lane) const {
    with_constant<0, kStrips>(index, [&](auto constant) {
#pragma unroll
      for (int square = 0; square < Strip<T>::kSquares; ++square) {
        const int i = constant * kPairsPerStrip + square * kSquareSize / 2;
        strip.write_pairs(square, {pairs_[i], pairs_[i + 1], pairs_[i + 2], pairs_[i + 3]}, lane);
      }
      // Keeps the branches apart: merged, they would copy the registers first.
      asm volatile("// strip %0" ::"n"(int{constant}));
    });
  }

  Fragment<uint32_t, kStrips * kPairsPerStrip> pairs_;
  Cursor first_;
  int warp_;
};

}  // namespace torch_ext::gemm::hopper
