// A block of 128 x 128 values in shared memory, on its way to FP8.
#pragma once

#include "kernels/fp8/quantize.h"
#include "kernels/fp8/scale.cuh"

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

// A Quantized in few and narrow numbers, since a thread has only some dozen values to spread the
// cost of its addresses over.
struct Layout {
  uint8_t* values = nullptr;
  float* scales = nullptr;
  int64_t values_per_matrix = 0, scales_per_matrix = 0, scales_per_k_block = 0;
  unsigned row_bytes = 0;
  bool by_blocks = false, shares = false;

  Layout() = default;
  Layout(const Quantized& x)  // NOLINT(google-explicit-constructor)
      : values(static_cast<uint8_t*>(x.values.data)),
        scales(static_cast<float*>(x.scales.view.data)),
        values_per_matrix(x.values.stride.inner),
        scales_per_matrix(x.scales.view.stride.inner),
        scales_per_k_block(x.scales.view.stride.col),
        row_bytes(static_cast<unsigned>(x.values.stride.row)),
        by_blocks(x.scales.by_blocks),
        shares(x.scales.shares) {}
};

struct Layouts {
  Layout plain, transposed;
  MatrixView sums;

  Layouts() = default;
  Layouts(const Target& x)  // NOLINT(google-explicit-constructor)
      : plain(x.plain), transposed(x.transposed), sums(x.sums) {}
};

// A square's place in a batch of matrices.
struct Corner {
  unsigned matrix, row, col;

  TX_DEVICE Corner transposed() const { return {matrix, col, row}; }
};

// Stores a square's part of one layout. A lane has a run of one row.
class LayoutWriter {
 public:
  static constexpr int kRun = kVectorBytes;
  using Run = Fragment<float, kRun>;

  // `first` is the run's place in its row, and `largest` that of the whole square.
  TX_DEVICE LayoutWriter(const Layout& to, const Corner& at, int rows, unsigned first,
                         float largest)
      : values_(row_address(to.values + at.matrix * to.values_per_matrix + at.col + first, at.row,
                            to.row_bytes)),
        scales_(to.scales + at.matrix * to.scales_per_matrix +
                at.col / kScaleBlock * to.scales_per_k_block +
                (to.by_blocks ? at.row / kScaleBlock : at.row)),
        row_bytes_(to.row_bytes),
        rows_(rows - static_cast<int>(at.row)),
        rows_with_scale_(first > 0      ? 0
                         : to.by_blocks ? 1
                                        : rows_),
        by_blocks_(to.by_blocks),
        shares_(to.shares),
        largest_(largest) {}

  TX_DEVICE bool wants_largest() const { return !by_blocks_; }

  TX_DEVICE void write(int row, float largest, const Run& run) {
    const bool is_faint = largest > 0 && largest < largest_ * kFaint;
    has_faint_ |= is_faint;
    const BlockScale scale(by_blocks_ || (shares_ && !is_faint) ? largest_ : largest, sign_);
    const auto words = scale.rounded(run);
    if (row < rows_)
      store_vector(reinterpret_cast<uint32_t*>(row_address(values_, row, row_bytes_)), words);
    if (row < rows_with_scale_) scales_[row] = scale.scale;
  }

  // By all threads. Shared scales with faint rows take the opposite signs, for products to know.
  TX_DEVICE bool writes_again() {
    if (!shares_ || sign_ < 0 || !__syncthreads_or(has_faint_)) return false;
    sign_ = -1;
    return true;
  }

 private:
  uint8_t* values_;
  float* scales_;
  unsigned row_bytes_;
  int rows_, rows_with_scale_;
  bool by_blocks_, shares_, has_faint_ = false;
  float largest_, sign_ = 1;
};

template <class T, int kThreads>
class Square {
  static constexpr int kWarps = kThreads / kWarpSize;
  static constexpr int kSize = kVectorSize<T>;
  static constexpr int kRun = LayoutWriter::kRun;
  static constexpr int kLanesPerRow = kScaleBlock / kRun;
  static constexpr int kRowStep = kThreads / kLanesPerRow;

 public:
  TX_DEVICE void put(int row, int col, const Vector<T>& vector) {
    *reinterpret_cast<Vector<T>*>(&values_[row][swizzled(row, col)]) = vector;
  }

  // By all threads, each with the largest of what it has put.
  TX_DEVICE void finish(Largest<T> largest) {
    largest.template over<kWarpSize>();
    if (lane_id() == 0) largest_[threadIdx.x / kWarpSize] = largest.word();
  }

  // By all threads, after a barrier. The matrices have so many rows and columns.
  TX_DEVICE void write(const Layouts& to, const Corner& corner, int rows, int cols) const {
    Largest<T> of_warps;
    of_warps.add(largest_[lane_id() % kWarps]);
    const float largest = of_warps.template over<kWarps>().of_all();
    if (to.plain.values != nullptr) {
      LayoutWriter writer(to.plain, corner, rows, first_of_run(), largest);
      do {
        write_rows(writer);
      } while (writer.writes_again());
    }
    if (to.transposed.values != nullptr) {
      LayoutWriter writer(to.transposed, corner.transposed(), cols, first_of_run(), largest);
      do {
        write_cols(writer, to.sums, corner, cols);
      } while (writer.writes_again());
    }
  }

 private:
  // A warp reads 16 bytes of every 16th row at once.
  TX_DEVICE static unsigned swizzled(unsigned row, unsigned col) {
    return col ^ row / kRun * kSize;
  }
  TX_DEVICE static unsigned first_of_run() { return lane_id() % kLanesPerRow * kRun; }

  TX_DEVICE void write_rows(LayoutWriter& writer) const {
#pragma unroll
    for (int i = 0; i < kScaleBlock / kRowStep; ++i) {
      const int row = threadIdx.x / kLanesPerRow + i * kRowStep;
      const auto vectors = make_fragment<kRun / kSize>([&](int j) {
        return Vector<T>::at(&values_[row][swizzled(row, first_of_run() + j * kSize)]);
      });
      Largest<T> largest;
      if (writer.wants_largest()) {
#pragma unroll
        for (int j = 0; j < kRun / kSize; ++j) largest.add(vectors[j]);
        largest.template over<kLanesPerRow>();
      }
      writer.write(row, largest.of_all(), make_fragment<kRun>([&](int j) {
                     return widen(vectors[j / kSize])[j % kSize];
                   }));
    }
  }

  // A lane takes the columns of one word.
  TX_DEVICE void write_cols(LayoutWriter& writer, const MatrixView& sums, const Corner& corner,
                            int cols) const {
    constexpr int kCols = Largest<T>::kPlaces;
#pragma unroll 1
    for (int col = threadIdx.x / kLanesPerRow * kCols; col < kScaleBlock; col += kRowStep * kCols) {
      const T* const first = &values_[first_of_run()][swizzled(first_of_run(), col)];
      const auto words = make_fragment<kRun>(
          [&](int i) { return *reinterpret_cast<const uint32_t*>(first + i * kScaleBlock); });
      Largest<T> largest;
      if (writer.wants_largest()) {
#pragma unroll
        for (int i = 0; i < kRun; ++i) largest.add(words[i]);
        largest.template over<kLanesPerRow>();
      }
      const auto runs = make_fragment<kCols>([&](int j) {
        return make_fragment<kRun>([&](int i) { return Largest<T>::value_in(words[i], j); });
      });
#pragma unroll
      for (int j = 0; j < kCols; ++j) writer.write(col + j, largest.at(j), runs[j]);
      if (!sums) continue;
#pragma unroll
      for (int j = 0; j < kCols; ++j) {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < kRun; ++i) sum += runs[j][i];
        sum = sum_over<kLanesPerRow>(sum);
        if (const int own = corner.col + col + j; first_of_run() == 0 && own < cols) {
          static_cast<float*>(
              sums.data)[Coord{0, corner.matrix, corner.row / kScaleBlock, own}.dot(sums.stride)] =
              sum;
        }
      }
    }
  }

  alignas(kVectorBytes) T values_[kScaleBlock][kScaleBlock];
  uint32_t largest_[kWarps];
};

}  // namespace torch_ext::fp8
