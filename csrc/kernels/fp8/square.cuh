// A block of 128 x 128 values in shared memory, on its way to FP8.
#pragma once

#include <cfloat>

#include "kernels/core/stream.cuh"
#include "kernels/fp8/quantize.h"

namespace torch_ext::fp8 {

inline constexpr int kThreads = 256;
inline constexpr int kWarps = kThreads / kWarpSize;

// Over neighbouring lanes.
template <int kLanes, class Combine>
TX_DEVICE float over_lanes(float value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

template <int kLanes>
TX_DEVICE float largest_over(float value) {
  return over_lanes<kLanes>(value, [](float a, float b) { return fmaxf(a, b); });
}

template <int kLanes>
TX_DEVICE float sum_over(float value) {
  return over_lanes<kLanes>(value, [](float a, float b) { return a + b; });
}

// It passes over NaN, which then spoils no value but its own.
template <int kSize>
TX_DEVICE float largest_of(const Fragment<float, kSize>& x, float largest = 0) {
#pragma unroll
  for (int i = 0; i < kSize; ++i) largest = fmaxf(largest, fabsf(x[i]));
  return largest;
}

template <class T>
class Square {
  static constexpr int kSize = kVectorSize<T>;
  // A lane rounds so many values of one row of the result, to store them as a vector.
  static constexpr int kRun = kVectorBytes;
  static constexpr int kLanesPerRow = kScaleBlock / kRun;
  static constexpr int kRowStep = kThreads / kLanesPerRow;
  using Run = Fragment<float, kRun>;

 public:
  TX_DEVICE void put(int row, int col, const Vector<T>& vector) {
    *reinterpret_cast<Vector<T>*>(&values_[row][swizzled(row, col)]) = vector;
  }

  // By all threads, each with the largest magnitude that it has put.
  TX_DEVICE void finish(float largest) {
    largest = largest_over<kWarpSize>(largest);
    if (lane_id() == 0) largest_[threadIdx.x / kWarpSize] = largest;
  }

  // By all threads, after a barrier. `corner` is the square's place in a matrix of `size`.
  TX_DEVICE void write(const Target& target, const Coord& corner, const Coord& size) const {
    const float largest = largest_over<kWarps>(largest_[lane_id() % kWarps]);
    if (target.plain.values) write_rows(target.plain, corner, size.row - corner.row, largest);
    if (target.transposed.values) write_cols(target, corner, size.col - corner.col, largest);
  }

 private:
  // A warp reads 16 bytes of every 16th row at once.
  TX_DEVICE static unsigned swizzled(unsigned row, unsigned col) {
    return col ^ row / kRun * kSize;
  }
  TX_DEVICE static unsigned first_of_run() { return lane_id() % kLanesPerRow * kRun; }

  TX_DEVICE void write_rows(const Quantized& to, const Coord& corner, int rows,
                            float largest) const {
    const Writer writer(to, corner, rows, largest);
#pragma unroll 2
    for (int row = threadIdx.x / kLanesPerRow; row < kScaleBlock; row += kRowStep) {
      const auto parts = make_fragment<kRun / kSize>([&](int i) {
        return widen(Vector<T>::at(&values_[row][swizzled(row, first_of_run() + i * kSize)]));
      });
      writer.write(row, make_fragment<kRun>([&](int i) { return parts[i / kSize][i % kSize]; }));
    }
  }

  // A lane takes the columns of one word.
  TX_DEVICE void write_cols(const Target& target, const Coord& corner, int cols,
                            float largest) const {
    constexpr int kCols = sizeof(uint32_t) / sizeof(T);
    const Writer writer(target.transposed, corner.transposed(), cols, largest);
#pragma unroll 1
    for (int col = threadIdx.x / kLanesPerRow * kCols; col < kScaleBlock; col += kRowStep * kCols) {
      const T* const first = &values_[first_of_run()][swizzled(first_of_run(), col)];
      const auto words =
          make_fragment<kRun>([&](int i) { return load_vector<kCols>(first + i * kScaleBlock); });
#pragma unroll
      for (int j = 0; j < kCols; ++j) {
        const Run run = make_fragment<kRun>([&](int i) { return convert<float>(words[i][j]); });
        writer.write(col + j, run);
        if (!target.sums) continue;
        float sum = 0;
#pragma unroll
        for (int i = 0; i < kRun; ++i) sum += run[i];
        sum = sum_over<kLanesPerRow>(sum);
        if (first_of_run() == 0 && col + j < cols) {
          *reinterpret_cast<float*>(target.sums.address(
              {0, corner.inner, corner.row / kScaleBlock, corner.col + col + j})) = sum;
        }
      }
    }
  }

  // Stores the square's part of an operand.
  class Writer {
   public:
    TX_DEVICE Writer(const Quantized& to, const Coord& corner, int rows, float largest)
        : to_(to),
          values_(static_cast<uint8_t*>(to.values.data) + corner.dot(to.values.stride) +
                  first_of_run()),
          scales_(static_cast<float*>(to.scales.view.data) +
                  Coord{0, corner.inner,
                        to.scales.by_blocks ? corner.row / kScaleBlock : corner.row,
                        corner.col / kScaleBlock}
                      .dot(to.scales.view.stride)),
          rows_(rows),
          largest_(largest) {}

    // An infinite value gives an infinite scale, and so NaN.
    TX_DEVICE void write(int row, const Run& run) const {
      const bool by_blocks = to_.scales.by_blocks;
      const float largest = by_blocks ? largest_ : largest_over<kLanesPerRow>(largest_of(run));
      const float scale = fmaxf(__fdiv_rn(largest, kLargest), FLT_MIN);
      const float inverse = __frcp_rn(scale);
      if (row >= rows_) return;
      store_vector(reinterpret_cast<uint32_t*>(values_ + row * to_.values.stride.row),
                   make_fragment<kRun / 4>([&](int i) {
                     const auto at = [&](int j) { return multiply(run[4 * i + j], inverse); };
                     return round_four(at(0), at(1), at(2), at(3));
                   }));
      if (first_of_run() == 0 && (row == 0 || !by_blocks)) {
        scales_[row * to_.scales.view.stride.row] = scale;
      }
    }

   private:
    TX_DEVICE static uint32_t round_four(float a, float b, float c, float d) {
      uint32_t bytes;
      asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
          "  cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
          : "=r"(bytes)
          : "f"(a), "f"(b), "f"(c), "f"(d));
      return bytes;
    }

    const Quantized& to_;
    uint8_t* values_;
    float* scales_;
    int rows_;
    float largest_;
  };

  alignas(kVectorBytes) T values_[kScaleBlock][kScaleBlock];
  float largest_[kWarps];
};

}  // namespace torch_ext::fp8
