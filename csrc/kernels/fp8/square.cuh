// A block of 128 x 128 values in shared memory, on its way to FP8.
#pragma once

#include <cfloat>

#include "kernels/core/stream.cuh"
#include "kernels/fp8/quantize.h"

namespace torch_ext::fp8 {

// Over neighbouring lanes.
template <int kLanes>
TX_DEVICE float sum_over(float value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

// The largest magnitude in each place of a word of T. It passes over NaN, which then spoils no
// value but its own.
template <class T>
class Largest {
 public:
  static constexpr int kPlaces = sizeof(uint32_t) / sizeof(T);

  TX_DEVICE void add(uint32_t word) {
    const auto as = []<class To>(uint32_t bits, Type<To>) {
      To value;
      memcpy(&value, &bits, sizeof(value));
      return value;
    };
    if constexpr (Float16<T>) {
      const Type<std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>> pair;
      const auto larger = __hmax2(as(word_, pair), __habs2(as(word, pair)));
      memcpy(&word_, &larger, sizeof(word_));
    } else {
      word_ = __float_as_uint(fmaxf(__uint_as_float(word_), fabsf(__uint_as_float(word))));
    }
  }

  TX_DEVICE void add(const Vector<T>& vector) {
    const uint4& words = vector.words[0];
    for (const uint32_t word : {words.x, words.y, words.z, words.w}) add(word);
  }

  // Over neighbouring lanes.
  template <int kLanes>
  TX_DEVICE Largest& over() {
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
      add(__shfl_xor_sync(kAllLanes, word_, distance));
    }
    return *this;
  }

  TX_DEVICE uint32_t word() const { return word_; }
  TX_DEVICE float at(int place) const { return value_in(word_, place); }
  TX_DEVICE float of_all() const { return fmaxf(at(0), at(kPlaces - 1)); }

  TX_DEVICE static float value_in(uint32_t word, int place) {
    return widen(Vector<T>{{{word}}})[place];
  }

 private:
  uint32_t word_ = 0;
};

// An infinite value gives an infinite scale, and so NaN.
struct BlockScale {
  float scale, inverse, faint;

  TX_DEVICE explicit BlockScale(float largest) {
    scale = fmaxf(__fdiv_rn(largest, kLargest), FLT_MIN);
    inverse = __frcp_rn(scale);
    faint = largest * kFaint;
  }

  // For a row of this block with that largest magnitude.
  TX_DEVICE BlockScale of_row(const Quantized& to, float largest) const {
    const bool is_own = to.shares ? largest > 0 && largest < faint : !to.scales.by_blocks;
    return is_own ? BlockScale(largest) : *this;
  }
};

template <class T, int kThreads>
class Square {
  static constexpr int kWarps = kThreads / kWarpSize;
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

  // By all threads, each with the largest of what it has put.
  TX_DEVICE void finish(Largest<T> largest) {
    largest.template over<kWarpSize>();
    if (lane_id() == 0) largest_[threadIdx.x / kWarpSize] = largest.word();
  }

  // By all threads, after a barrier. `corner` is the square's place in a matrix of `size`.
  TX_DEVICE void write(const Target& target, const Coord& corner, const Coord& size) const {
    Largest<T> largest;
    largest.add(largest_[lane_id() % kWarps]);
    const BlockScale whole(largest.template over<kWarps>().of_all());
    if (target.plain.values) write_rows(target.plain, corner, size.row - corner.row, whole);
    if (target.transposed.values) write_cols(target, corner, size.col - corner.col, whole);
  }

 private:
  // A warp reads 16 bytes of every 16th row at once.
  TX_DEVICE static unsigned swizzled(unsigned row, unsigned col) {
    return col ^ row / kRun * kSize;
  }
  TX_DEVICE static unsigned first_of_run() { return lane_id() % kLanesPerRow * kRun; }

  TX_DEVICE void write_rows(const Quantized& to, const Coord& corner, int rows,
                            const BlockScale& whole) const {
    const Writer writer(to, corner, rows, whole);
#pragma unroll
    for (int i = 0; i < kScaleBlock / kRowStep; ++i) {
      const int row = threadIdx.x / kLanesPerRow + i * kRowStep;
      const auto vectors = make_fragment<kRun / kSize>([&](int j) {
        return Vector<T>::at(&values_[row][swizzled(row, first_of_run() + j * kSize)]);
      });
      BlockScale scale = whole;
      if (!to.scales.by_blocks) {
        Largest<T> largest;
#pragma unroll
        for (int j = 0; j < kRun / kSize; ++j) largest.add(vectors[j]);
        scale = whole.of_row(to, largest.template over<kLanesPerRow>().of_all());
      }
      writer.write(row, scale, make_fragment<kRun>([&](int j) {
                     return widen(vectors[j / kSize])[j % kSize];
                   }));
    }
  }

  // A lane takes the columns of one word.
  TX_DEVICE void write_cols(const Target& target, const Coord& corner, int cols,
                            const BlockScale& whole) const {
    constexpr int kCols = Largest<T>::kPlaces;
    const bool by_blocks = target.transposed.scales.by_blocks;
    const Writer writer(target.transposed, corner.transposed(), cols, whole);
#pragma unroll 1
    for (int col = threadIdx.x / kLanesPerRow * kCols; col < kScaleBlock; col += kRowStep * kCols) {
      const T* const first = &values_[first_of_run()][swizzled(first_of_run(), col)];
      const auto words = make_fragment<kRun>(
          [&](int i) { return *reinterpret_cast<const uint32_t*>(first + i * kScaleBlock); });
      Largest<T> largest;
      if (!by_blocks) {
#pragma unroll
        for (int i = 0; i < kRun; ++i) largest.add(words[i]);
        largest.template over<kLanesPerRow>();
      }
#pragma unroll
      for (int j = 0; j < kCols; ++j) {
        const Run run =
            make_fragment<kRun>([&](int i) { return Largest<T>::value_in(words[i], j); });
        writer.write(col + j, whole.of_row(target.transposed, largest.at(j)), run);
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
    TX_DEVICE Writer(const Quantized& to, const Coord& corner, int rows, const BlockScale& whole)
        : values_(static_cast<uint8_t*>(to.values.data) + corner.dot(to.values.stride) +
                  first_of_run()),
          scales_(static_cast<float*>(to.scales.view.data) +
                  Coord{0, corner.inner,
                        to.scales.by_blocks ? corner.row / kScaleBlock : corner.row,
                        corner.col / kScaleBlock}
                      .dot(to.scales.view.stride)),
          row_bytes_(to.values.stride.row),
          rows_(rows),
          writes_scales_(!to.scales.by_blocks && first_of_run() == 0) {
      if (to.scales.by_blocks && threadIdx.x == 0) *scales_ = whole.scale;
    }

    TX_DEVICE void write(int row, const BlockScale& scale, const Run& run) const {
      const auto words = make_fragment<kRun / 4>([&](int i) {
        const auto at = [&](int j) { return multiply(run[4 * i + j], scale.inverse); };
        return round_four(at(0), at(1), at(2), at(3));
      });
      if (row < rows_) {
        store_vector(reinterpret_cast<uint32_t*>(row_address(values_, row, row_bytes_)), words);
        if (writes_scales_) scales_[row] = scale.scale;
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

    uint8_t* values_;
    float* scales_;
    unsigned row_bytes_;
    int rows_;
    bool writes_scales_;
  };

  alignas(kVectorBytes) T values_[kScaleBlock][kScaleBlock];
  uint32_t largest_[kWarps];
};

}  // namespace torch_ext::fp8
