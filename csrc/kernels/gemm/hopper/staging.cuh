// A warp's two shared-memory buffers, through which c comes in and the result goes out.
#pragma once

#include "kernels/core/ptx/copy.cuh"
#include "kernels/core/stream.cuh"
#include "kernels/gemm/hopper/pipeline.cuh"

namespace torch_ext::gemm::hopper {

// A thread's part of 16 x 16 accumulators, in wgmma's layout.
inline constexpr int kSquareCols = 16;
inline constexpr int kSquareSize = kStripRows * kSquareCols / kWarpSize;
using Square = Fragment<float, kSquareSize>;

// What follows from lane_id() would be computed early, and hold registers in the main loop.
TX_DEVICE int late_lane() { return opaque(lane_id()); }

// Where a thread's accumulator i lies in its warp's 16 rows.
TX_DEVICE int accumulator_row(int i, unsigned lane = lane_id()) { return lane / 4 + i / 2 % 2 * 8; }
TX_DEVICE int accumulator_col(int i, unsigned lane = lane_id()) {
  return lane % 4 * 2 + i / 4 * 8 + i % 2;
}

// The part of a matrix in global memory that a strip stands for.
template <class T>
struct Window {
  T* corner;
  int64_t row_stride, col_stride;
  int rows, cols;
  // The rows are aligned and hold whole vectors.
  bool by_vector;
};

// 16 rows of 128 bytes, swizzled as the result's tensor map expects.
template <class T>
class Strip {
 public:
  static constexpr int kCols = kStripRowBytes / sizeof(T);
  static constexpr int kSquares = kCols / kSquareCols;

  // Consecutive sequence numbers alternate between the buffers.
  TX_DEVICE Strip(int consumer_warp, unsigned sequence)
      : base_(shared::kStaging + consumer_warp * shared::kStagingPerWarp +
              sequence % 2 * kStripRows * kStripRowBytes) {}

  TX_DEVICE uint32_t address() const { return shared_at(base_); }

  TX_DEVICE void write(int square, const Square& values) const {
    if constexpr (Float16<T>) {
      write_pairs(square, {pack_pair<T>(values[0], values[1]), pack_pair<T>(values[2], values[3]),
                           pack_pair<T>(values[4], values[5]), pack_pair<T>(values[6], values[7])});
    } else {
#pragma unroll
      for (int i = 0; i < kSquareSize; i += 2) {
        *pair(square, i) = make_float2(values[i], values[i + 1]);
      }
    }
  }

  // The values' columns become the strip's rows.
  TX_DEVICE void write_transposed(int square, const Square& values, unsigned lane) const {
    ptx::store_transposed_matrices(
        shared_at(offset(lane / 16 * 8 + lane % 8, square * kSquareCols + lane / 8 % 2 * 8)),
        {pack_pair<T>(values[0], values[1]), pack_pair<T>(values[2], values[3]),
         pack_pair<T>(values[4], values[5]), pack_pair<T>(values[6], values[7])});
  }

  TX_DEVICE void write_pairs(int square, const uint32_t (&pairs)[4], int lane = lane_id()) const {
    ptx::store_matrices(matrix_row(square, lane), pairs);
  }

  TX_DEVICE Vector<T> read_vector(int row, int col) const { return Vector<T>::at(at(row, col)); }

  TX_DEVICE Square read(int square) const {
    if constexpr (Float16<T>) {
      uint32_t pairs[4];
      ptx::load_matrices(matrix_row(square), pairs);
      Fragment<T, kSquareSize> values;
      memcpy(&values, pairs, sizeof(values));
      return convert_each<float>(values);
    } else {
      return make_fragment<kSquareSize>([&](int i) {
        const float2 values = *pair(square, i / 2 * 2);
        return i % 2 == 0 ? values.x : values.y;
      });
    }
  }

  // Only for a window that allows vectors.
  TX_DEVICE void fetch_async(const Window<T>& from) const {
    for_each_vector(from, [](T* staged, const T* global) {
      ptx::copy_vector_async(ptx::shared_address(staged), global);
    });
  }

  TX_DEVICE void fetch(const Window<T>& from) const {
    for_each_element(
        from, [](T*, const T* global) { return *global; },
        [](T* staged, T*, T value) { *staged = value; });
  }

  TX_DEVICE void flush(const Window<T>& to) const {
    if (to.by_vector) {
      for_each_vector(to, [](const T* staged, T* global) {
        *reinterpret_cast<Vector<T>*>(global) = Vector<T>::at(staged);
      });
    } else if (to.col_stride == 1) {
      const bool has_pairs =
          Float16<T> && (to.cols | to.row_stride) % 2 == 0 && is_aligned(to.corner, 4);
      has_pairs ? flush_rows<uint32_t>(to) : flush_rows<T>(to);
    } else if (to.row_stride == 1 && (to.rows | to.col_stride) % kVectorSize<T> == 0 &&
               is_aligned(to.corner, kVectorBytes)) {
      flush_columns(to);
    } else {
      for_each_element(
          to, [](const T* staged, T*) { return *staged; },
          [](T*, T* global, T value) { *global = value; });
    }
  }

 private:
  static constexpr int kVectorsPerRow = kStripRowBytes / kVectorBytes;

  template <class Copy>
  TX_DEVICE void for_each_vector(const Window<T>& window, Copy copy) const {
    const int col = lane_id() % kVectorsPerRow * kVectorSize<T>;
#pragma unroll
    for (int first_row = 0; first_row < kStripRows; first_row += kWarpSize / kVectorsPerRow) {
      const int row = first_row + lane_id() / kVectorsPerRow;
      if (row < window.rows && col < window.cols) {
        copy(at(row, col), window.corner + row * window.row_stride + col);
      }
    }
  }

  // Contiguous rows of any alignment. A warp is alone on its scheduler here, so the time goes by
  // the count of instructions: all offsets are constants.
  template <class Word>
  TX_DEVICE void flush_rows(const Window<T>& to) const {
    constexpr int kPerWord = sizeof(Word) / sizeof(T);
    constexpr int kPerRow = kCols / kPerWord / kWarpSize;
    constexpr int kRows = 4 / kPerRow;
    const int col = kPerWord == 1 ? lane_id() : late_lane() * kPerWord;
    T* global = to.corner + col;
#pragma unroll 1
    for (int first = 0; first < to.rows; first += 8) {
#pragma unroll
      for (int part = 0; part < 8; part += kRows) {
        const auto values = make_fragment<kRows * kPerRow>([&](int i) {
          const T* staged = at(part + i / kPerRow, col + i % kPerRow * kWarpSize) + first * kCols;
          return *reinterpret_cast<const Word*>(staged);
        });
#pragma unroll
        for (int row = 0; row < kRows; ++row, global = advance(global, to.row_stride)) {
#pragma unroll
          for (int i = 0; i < kPerRow; ++i) {
            if (first + part + row < to.rows && col + i * kWarpSize < to.cols) {
              reinterpret_cast<Word*>(global)[i * kWarpSize] = values[row * kPerRow + i];
            }
          }
        }
      }
    }
  }

  // Aligned columns of whole vectors, as a swapped result has. A few lanes share each.
  TX_DEVICE void flush_columns(const Window<T>& to) const {
    constexpr int kSize = kVectorSize<T>;
    constexpr int kColsPerStep = kWarpSize * kSize / kStripRows;
    const unsigned lane = late_lane();
    const int row = lane % (kStripRows / kSize) * kSize;
    const int col = lane / 4 + (Float16<T> ? lane / 2 % 2 * 8 : 0);
    T* global = to.corner + col * to.col_stride + row;
#pragma unroll 1
    for (int first = 0; first < to.cols; first += kColsPerStep) {
      Vector<T> values;
      if constexpr (Float16<T>) {
        // A lane gets two rows of each matrix, so these four make up eight in a row.
        const int lent_row = lane / 2 % 2 * 8 + lane / 8 * 2 + lane % 2;
        uint32_t pairs[4];
        ptx::load_transposed_matrices(shared_at(offset(lent_row, first + lane / 4 % 2 * 8)), pairs);
        memcpy(&values, pairs, sizeof(values));
      } else {
        values =
            Vector<T>::of(make_fragment<kSize>([&](int i) { return *at(row + i, first + col); }));
      }
      if (row < to.rows && first + col < to.cols) *reinterpret_cast<Vector<T>*>(global) = values;
      global = advance(global, kColsPerStep * to.col_stride);
    }
  }

  // Any strides and alignment. The lanes run along the dimension that is nearer in memory.
  template <class Read, class Write>
  TX_DEVICE void for_each_element(const Window<T>& window, Read read, Write write) const {
    // A lane reads a few elements before it writes one, to overlap their latencies.
    constexpr int kRun = 8;
    const auto copy_run = [&](int row, int col, int row_step, int col_step) {
      if (row >= window.rows || col >= window.cols) return;
      const int count = row_step != 0 ? window.rows - row : window.cols - col;
      const int64_t step = row_step != 0 ? window.row_stride : window.col_stride;
      T* first = window.corner + row * window.row_stride + col * window.col_stride;
      const auto staged = [&](int i) { return at(row + i * row_step, col + i * col_step); };
      Fragment<T, kRun> values{};
      T* global = first;
#pragma unroll
      for (int i = 0; i < kRun; ++i, global = advance(global, step)) {
        if (i < count) values[i] = read(staged(i), global);
      }
      global = first;
#pragma unroll
      for (int i = 0; i < kRun; ++i, global = advance(global, step)) {
        if (i < count) write(staged(i), global, values[i]);
      }
    };
    if (window.row_stride != 0 && window.row_stride < window.col_stride) {
#pragma unroll 1
      for (int col = 0; col < window.cols; col += 2 * kRun) {
        copy_run(lane_id() % kStripRows, col + lane_id() / kStripRows * kRun, 0, 1);
      }
    } else {
#pragma unroll 1
      for (int step = 0; step / 2 * kWarpSize < window.cols; ++step) {
        copy_run(step % 2 * kRun, step / 2 * kWarpSize + lane_id(), 1, 0);
      }
    }
  }

  TX_DEVICE int offset(unsigned row, unsigned col) const {
    return base_ + swizzled(row, col * sizeof(T));
  }

  TX_DEVICE T* at(int row, int col) const { return &shared_value<T>(offset(row, col)); }

  TX_DEVICE float2* pair(int square, int i) const {
    return reinterpret_cast<float2*>(
        at(accumulator_row(i), square * kSquareCols + accumulator_col(i)));
  }

  TX_DEVICE uint32_t matrix_row(int square, unsigned lane = lane_id()) const {
    return shared_at(offset(lane % kStripRows, square * kSquareCols + lane / kStripRows * 8));
  }

  int base_;
};

}  // namespace torch_ext::gemm::hopper
