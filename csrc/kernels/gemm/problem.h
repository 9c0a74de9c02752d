#pragma once

#include <limits>
#include <optional>
#include <vector>

#include "kernels/core/output.h"
#include "kernels/gemm/math.h"
#include "kernels/gemm/work_tile.h"

namespace torch_ext::gemm {

// Coordinates are 32-bit in TMA and cuBLAS, and a tile may hang over the edge.
inline constexpr int64_t kMaxDimension = std::numeric_limits<int32_t>::max() - 1023;

inline constexpr int kMaxSegments = 4;

// An operand, indexed [m, k] for a and [n, k] for b, so that both are handled alike.
struct Operand {
  MatrixView view;
  // Batch sizes of 1 where the operand is broadcast.
  Coord size;
  // If set, an operand that lies the other way is not aligned, and so is packed.
  std::optional<bool> needed_k_major;
  // Only for an aligned operand of 16 bits in a grouped product: stored row i is the view's
  // index[i].
  const int32_t* index = nullptr;
  // Only for FP8, which needs them.
  Scales scales;
  // If it is made of other operands (segments.h), `view` is the first one's and `size` the whole's.
  std::vector<Operand> segments;
  int across = 1;
  bool is_paired = false;
  // Of its rows or of the sum, for 16 bits on Hopper. At most one operand has one.
  Limit limit;

  Operand(const MatrixView& matrix, const Coord& batch, int64_t rows, int64_t k)
      : view(matrix),
        size{matrix.stride.outer != 0 ? batch.outer : 1, matrix.stride.inner != 0 ? batch.inner : 1,
             rows, k} {}

  // Whether k, rather than m or n, is the dimension that is closest in memory.
  bool k_major() const {
    // wgmma takes FP8 in no other way.
    if (is_fp8(view.dtype)) return true;
    if (needed_k_major) return *needed_k_major;
    const Coord& stride = view.stride;
    if (size.row == 1 || size.col == 1) return stride.row != 1 && stride.col <= 1;
    return stride.row == 0 || (stride.col != 0 && stride.col <= stride.row);
  }

  // The same memory with that closest dimension as its columns.
  MatrixView storage() const { return k_major() ? view : view.transposed(); }
  Coord storage_size() const { return k_major() ? size : size.transposed(); }

  // Whether the stored rows are contiguous, distinct and on 16-byte boundaries. Segments answer for
  // themselves.
  bool is_aligned() const {
    return !segments.empty() || (storage().has_plain_rows(storage_size()) &&
                                 storage().has_aligned_rows(storage_size().col));
  }

  // Each segment starts a whole number of lines after the one before, in both directions.
  int64_t first_row_of(int n) const { return start_of(n, 1, &Coord::row); }
  int64_t first_k_of(int k) const { return start_of(k, across, &Coord::col); }
  int along_k() const { return static_cast<int>(segments.size()) / across; }

 private:
  int64_t start_of(int count, size_t step, int64_t Coord::*side) const {
    int64_t start = 0;
    for (int i = 0; i < count; ++i) {
      start += round_up(segments[i * step].size.*side, kLineBytes / size_of(view.dtype));
    }
    return start;
  }
};

// The linear epilogue of a * b^T, for a result of `size`.
struct Problem {
  Coord size;
  Operand a;
  Operand b;
  Output output;
  bool allow_tf32 = false;

  int64_t k() const { return a.size.col; }

  Limit limit() const {
    Limit found = b.limit ? b.limit : a.limit;
    if (b.limit && found.side == Limit::Side::Rows) found.side = Limit::Side::Cols;
    return found;
  }

  // Whether neighbouring rows of the result are closer in memory than neighbouring columns.
  bool is_by_columns() const {
    const Coord& stride = output.out.stride;
    return size.col == 1 || (size.row > 1 && stride.row < stride.col);
  }

  // The same result, computed as b * a^T.
  Problem swapped() const { return {size.transposed(), b, a, output.transposed(), allow_tf32}; }
};

}  // namespace torch_ext::gemm
