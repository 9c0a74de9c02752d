// Where a consumer's accumulators lie in the result, strip by strip.
#pragma once

#include "kernels/gemm/hopper/k_loop.cuh"
#include "kernels/gemm/hopper/staging.cuh"

namespace torch_ext::gemm::hopper {

// One consumer's part of a tile.
struct ConsumerTile : TileOrigin {
  int row_end, col_end, partial, is_last;

  // From the copy that lane 0 holds.
  TX_DEVICE ConsumerTile(const WorkTile& tile, int first_row)
      : TileOrigin{from_lane_0(tile.origin.outer), from_lane_0(tile.origin.inner),
                   from_lane_0(tile.origin.row) + first_row, from_lane_0(tile.origin.col)},
        row_end(from_lane_0(tile.row_end)),
        col_end(from_lane_0(tile.col_end)),
        partial(from_lane_0(tile.partial)),
        is_last(from_lane_0(tile.is_last)) {}
};

// Walks over those of a warp's strips that touch the result. The loops over it are not
// unrolled, which keeps the code small: only the use of the registers is spelled out.
template <class Element, int kRows, int kCols>
struct StripCursor {
  static constexpr int kBands = kRows / kMmaRows;
  static constexpr int kWidth = Strip<Element>::kCols;
  static constexpr int kPerBand = ceil_div(kCols, kWidth);
  const ConsumerTile& tile;
  // Of the tile.
  int cols;
  int row;
  int band = 0;
  int strip = 0;

  TX_DEVICE explicit operator bool() const { return band < kBands && row < tile.row_end; }
  TX_DEVICE int col() const { return tile.col + strip * kWidth; }

  TX_DEVICE void advance() {
    if (++strip * kWidth < cols && col() < tile.col_end) return;
    strip = 0;
    row += kMmaRows;
    ++band;
  }

  // TMA clips a strip at the result's edge, but not at the tile's.
  TX_DEVICE bool suits_tma() const {
    return (strip + 1) * kWidth <= cols || tile.col + cols >= tile.col_end;
  }

  TX_DEVICE Window<Element> window(const MatrixView& matrix, bool by_vector) const {
    const Coord corner{tile.outer, tile.inner, row, col()};
    return {static_cast<Element*>(matrix.data) + corner.dot(matrix.stride),
            matrix.stride.row,
            matrix.stride.col,
            min(tile.row_end - row, kStripRows),
            min(min(tile.col_end, tile.col + cols) - col(), kWidth),
            by_vector};
  }

  // Calls visit(square of the strip, its accumulators), and keeps the changes to those.
  template <class Visit>
  TX_DEVICE void for_each_square(Accumulators<kRows, kCols>& accumulators, Visit visit) const {
    with_constant<0, kBands * kPerBand>(band * kPerBand + strip, [&](auto index) {
      constexpr int kFirst = index % kPerBand * kWidth / 2;
      auto& registers = accumulators[index / kPerBand];
#pragma unroll
      for (int first = kFirst; first < std::min(kFirst + kWidth / 2, kCols / 2);
           first += kSquareSize) {
        Square square = make_fragment<kSquareSize>([&](int i) { return registers[first + i]; });
        visit((first - kFirst) / kSquareSize, square);
#pragma unroll
        for (int i = 0; i < kSquareSize; ++i) registers[first + i] = square[i];
      }
      // Keeps the branches apart: merged, they would copy the registers first.
      asm volatile("// strip %0" ::"n"(int{index}));
    });
  }
};

}  // namespace torch_ext::gemm::hopper
