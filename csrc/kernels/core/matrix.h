// Strided batches of matrices: how the kernels see a tensor.
#pragma once

#include "kernels/core/common.h"

namespace torch_ext {

inline constexpr int kLineBytes = 128;

// Rows that start on a cache line are read in the fewest requests; short ones are not worth it.
constexpr int64_t packed_row_elements(int64_t cols, int element_bytes) {
  const bool is_long = cols * element_bytes > int64_t{4} * kLineBytes;
  return round_up(cols, (is_long ? kLineBytes : kVectorBytes) / element_bytes);
}

// An index, a size or a stride in each of two batch dimensions and the matrix's own two.
// Two batch dimensions cover attention's [batch, head] views, which do not merge into one.
struct Coord {
  int64_t outer = 0;
  int64_t inner = 0;
  int64_t row = 0;
  int64_t col = 0;

  TX_HOST_DEVICE int64_t dot(const Coord& other) const {
    return outer * other.outer + inner * other.inner + row * other.row + col * other.col;
  }
  TX_HOST_DEVICE int64_t volume() const { return outer * inner * row * col; }
  TX_HOST_DEVICE Coord transposed() const { return {outer, inner, col, row}; }
  bool operator==(const Coord&) const = default;
};

// Contiguous elements.
struct Buffer {
  void* data = nullptr;
  DType dtype = DType::Float;

  TX_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
};

// Strides count elements, and are 0 along a broadcast dimension or one of size 1.
struct MatrixView {
  void* data = nullptr;
  DType dtype = DType::Float;
  Coord stride;

  TX_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  TX_HOST_DEVICE char* address(const Coord& index) const {
    return static_cast<char*>(data) + index.dot(stride) * size_of(dtype);
  }

  MatrixView transposed() const { return {data, dtype, stride.transposed()}; }

  bool has_rows_on_lines() const { return stride.row * size_of(dtype) % kLineBytes == 0; }

  // The most bytes, up to a vector's, that the distance between any two rows is a multiple of.
  int stride_alignment() const {
    const int64_t bits = (stride.outer | stride.inner | stride.row) * size_of(dtype) | kVectorBytes;
    return static_cast<int>(bits & -bits);
  }

  // Whether the rows are contiguous and distinct.
  bool has_plain_rows(const Coord& size) const {
    return (stride.col == 1 || size.col == 1) && (size.row == 1 || stride.row >= size.col);
  }

  // Whether every row is contiguous and starts on a 16-byte boundary.
  bool has_aligned_rows(int64_t cols) const {
    return (stride.col == 1 || cols == 1) && is_aligned(data, kVectorBytes) &&
           stride_alignment() == kVectorBytes;
  }

  bool has_whole_vectors(int64_t cols) const {
    return has_aligned_rows(cols) && cols * size_of(dtype) % kVectorBytes == 0;
  }
};

}  // namespace torch_ext
