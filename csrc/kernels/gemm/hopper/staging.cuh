// A warp's ring of shared-memory buffers, through which c comes in and the result goes out.
#pragma once

#include "kernels/core/ptx/copy.cuh"
#include "kernels/core/stream.cuh"
#include "kernels/gemm/hopper/pipeline.cuh"

namespace torch_ext::gemm::hopper {

// A thread's part of a 16 x 32 piece, in wgmma's accumulator layout.
inline constexpr int kPieceSize = kPieceRows * kPieceCols / kWarpSize;
using Piece = Fragment<float, kPieceSize>;

TX_DEVICE int row_in_piece(int i) { return lane_id() / 4 + i / 2 % 2 * 8; }
TX_DEVICE int col_in_piece(int i) { return lane_id() % 4 * 2 + i / 4 * 8 + i % 2; }

// One piece of T, swizzled as the result's tensor map expects.
template <class T>
class StagedPiece {
 public:
  static constexpr int kRowBytes = kPieceCols * sizeof(T);
  static constexpr int kBytes = kPieceRows * kRowBytes;
  static constexpr int kRingSize = shared::kStagingPerWarp / kBytes;

  TX_DEVICE StagedPiece(int consumer_warp, unsigned sequence)
      : base_(shared::kStaging + consumer_warp * shared::kStagingPerWarp +
              sequence % kRingSize * kBytes) {}

  TX_DEVICE uint32_t address() const { return shared_at(base_); }

  TX_DEVICE void write(const Piece& piece) const {
    if constexpr (Float16<T>) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i)
          pairs[i] = pack(piece[8 * half + 2 * i], piece[8 * half + 2 * i + 1]);
        ptx::store_matrices(matrix_row(half), pairs);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kPieceSize; i += 2) {
        store_vector(at(row_in_piece(i), col_in_piece(i)), Fragment<T, 2>{piece[i], piece[i + 1]});
      }
    }
  }

  TX_DEVICE Piece read() const {
    if constexpr (Float16<T>) {
      uint32_t pairs[2][4];
      ptx::load_matrices(matrix_row(0), pairs[0]);
      ptx::load_matrices(matrix_row(1), pairs[1]);
      Fragment<T, kPieceSize> values;
      memcpy(&values, pairs, sizeof(values));
      return convert_each<float>(values);
    } else {
      return make_fragment<kPieceSize>(
          [&](int i) { return load_vector<2>(at(row_in_piece(i), col_in_piece(i & ~1)))[i % 2]; });
    }
  }

  // Starts copying in the first `rows` x `cols` elements, from aligned rows of whole vectors.
  TX_DEVICE void fetch(const T* corner, int64_t row_stride, int rows, int cols) const {
    constexpr int kLanesPerRow = kRowBytes / kVectorBytes;
    const int col = lane_id() % kLanesPerRow * kVectorSize<T>;
#pragma unroll
    for (int first_row = 0; first_row < kPieceRows; first_row += kWarpSize / kLanesPerRow) {
      const int row = first_row + lane_id() / kLanesPerRow;
      if (row < rows && col < cols) {
        ptx::copy_vector_async(shared_at(offset(row, col)), corner + row * row_stride + col);
      }
    }
  }

  // Copies out under any strides and alignment, with the lanes along the nearer dimension.
  TX_DEVICE void flush(T* corner, const Coord& stride, int rows, int cols) const {
    if (rows == 1 || (cols > 1 && stride.col <= stride.row)) {
      if (lane_id() >= cols) return;
      T* to = corner + lane_id() * stride.col;
#pragma unroll 8
      for (int row = 0; row < rows; ++row, to += stride.row) *to = *at(row, lane_id());
    } else {
      const int row = lane_id() % kPieceRows;
      if (row >= rows) return;
#pragma unroll 4
      for (int col = lane_id() / kPieceRows; col < cols; col += kWarpSize / kPieceRows) {
        corner[row * stride.row + col * stride.col] = *at(row, col);
      }
    }
  }

 private:
  TX_DEVICE static uint32_t pack(float low, float high) {
    uint32_t bits;
    if constexpr (std::is_same_v<T, __half>) {
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    }
    return bits;
  }

  // The swizzle XORs the index of a 16-byte chunk with that of its 128-byte line.
  TX_DEVICE int offset(unsigned row, unsigned col) const {
    const unsigned line = row * kRowBytes / 128 % (kRowBytes / kVectorBytes);
    return base_ + row * kRowBytes + (col * unsigned{sizeof(T)} ^ line * kVectorBytes);
  }

  TX_DEVICE T* at(int row, int col) const {
    return reinterpret_cast<T*>(shared_memory + offset(row, col));
  }

  TX_DEVICE uint32_t matrix_row(int half) const {
    return shared_at(offset(lane_id() % kPieceRows, lane_id() / kPieceRows * 8 + half * 16));
  }

  int base_;
};

}  // namespace torch_ext::gemm::hopper
