// Eight neighbouring values of a row, whose type may be known only at run time. Loading and
// converting are two steps, so that a thread can have all of its loads on their way at once.
#pragma once

#include <span>

#include "kernels/core/stream.cuh"

namespace torch_ext::rows {

inline constexpr int kChunk = 8;

// What a kernel may assume of all its matrices. The first three have aligned rows of whole chunks.
// With 16 bits, branching on the type would take longer than memory does.
enum class Access : uint8_t { BFloat16, Half, UpToFloat, Any, AnyInDouble };

constexpr bool is_narrow(Access access) { return access <= Access::Half; }
constexpr bool is_whole(Access access) { return access <= Access::UpToFloat; }

// The first matrix is present.
inline Access access_for(std::span<const MatrixView> matrices, bool has_whole_chunks) {
  const DType first = matrices[0].dtype;
  bool is_alike = size_of(first) == 2;
  for (const MatrixView& matrix : matrices) {
    if (!matrix) continue;
    if (matrix.dtype == DType::Double) return Access::AnyInDouble;
    is_alike &= matrix.dtype == first;
    has_whole_chunks &= matrix.has_aligned_rows(kChunk);
  }
  if (!has_whole_chunks) return Access::Any;
  return !is_alike ? Access::UpToFloat : first == DType::Half ? Access::Half : Access::BFloat16;
}

// Calls visit(std::integral_constant of the access).
template <int kIndex = 0, class Visit>
void visit_access(Access access, Visit visit) {
  constexpr auto kAccess = static_cast<Access>(kIndex);
  if constexpr (kAccess != Access::AnyInDouble) {
    if (access != kAccess) return visit_access<kIndex + 1>(access, visit);
  }
  visit(std::integral_constant<Access, kAccess>{});
}

// Its functions take a matrix whose first row is the chunk's.
template <Access kAccess>
class Chunk {
 public:
  static constexpr bool kIsWhole = is_whole(kAccess);
  using Compute = std::conditional_t<kAccess == Access::AnyInDouble, double, float>;
  using Values = Fragment<Compute, kChunk>;

  // An absent one stays so, since its strides are 0.
  TX_DEVICE static MatrixView from_row(MatrixView matrix, const Coord& row) {
    const int bytes = is_narrow(kAccess) ? 2 : size_of(matrix.dtype);
    matrix.data = static_cast<char*>(matrix.data) + row.dot(matrix.stride) * bytes;
    return matrix;
  }

  // Zeros after the first `count`.
  TX_DEVICE static Chunk load(const MatrixView& matrix, int64_t col, int count) {
    Chunk chunk{};
    if (count <= 0) return chunk;
    if constexpr (kIsWhole) {
      const uint4* first = address(matrix, col);
      chunk.held_[0] = first[0];
      if (is_float(matrix)) chunk.held_[kWords - 1] = first[1];
    } else {
      chunk.held_ = load_as<Compute, kChunk>(matrix, {.col = col}, count);
    }
    return chunk;
  }

  TX_DEVICE Values values(const MatrixView& matrix) const {
    if constexpr (!kIsWhole) {
      return held_;
    } else if (is_float(matrix)) {
      return Vector<float, kChunk>{{held_[0], held_[kWords - 1]}}.unpack();
    } else if (is_half(matrix)) {
      return widen(Vector<__half>{{held_[0]}});
    } else {
      return widen(Vector<__nv_bfloat16>{{held_[0]}});
    }
  }

  // As `matrix` would hold them.
  TX_DEVICE static Chunk rounded(const MatrixView& matrix, const Values& x) {
    Chunk chunk{};
    if constexpr (!kIsWhole) {
      chunk.held_ = visit_floating(matrix.dtype, [&]<class T>(Type<T>) {
        return convert_each<Compute>(convert_each<T>(x));
      });
    } else if (is_float(matrix)) {
      const auto vector = Vector<float, kChunk>::of(x);
      chunk.held_[0] = vector.words[0];
      chunk.held_[kWords - 1] = vector.words[1];
    } else {
      chunk.held_[0] =
          is_half(matrix) ? narrow<__half>(x).words[0] : narrow<__nv_bfloat16>(x).words[0];
    }
    return chunk;
  }

  // Of a chunk that was rounded for this matrix.
  TX_DEVICE void store(const MatrixView& matrix, int64_t col, int count) const {
    if (count <= 0) return;
    if constexpr (kIsWhole) {
      uint4* first = address(matrix, col);
      first[0] = held_[0];
      if (is_float(matrix)) first[1] = held_[kWords - 1];
    } else {
      store_as(matrix, {.col = col}, count, held_);
    }
  }

  TX_DEVICE static void prefetch(const MatrixView& matrix, int col) {
    prefetch_to_l2(address(matrix, col));
  }

  // The sectors of this chunk and of the next.
  TX_DEVICE static void prefetch_pair(const MatrixView& matrix, int col, bool has_both) {
    prefetch(matrix, col);
    if (is_float(matrix) && has_both) prefetch(matrix, col + kChunk);
  }

 private:
  static constexpr int kWords = is_narrow(kAccess) ? 1 : 2;

  TX_DEVICE static bool is_float(const MatrixView& matrix) {
    return !is_narrow(kAccess) && matrix.dtype == DType::Float;
  }

  TX_DEVICE static bool is_half(const MatrixView& matrix) {
    return is_narrow(kAccess) ? kAccess == Access::Half : matrix.dtype == DType::Half;
  }

  TX_DEVICE static uint4* address(const MatrixView& matrix, int64_t col) {
    return reinterpret_cast<uint4*>(static_cast<char*>(matrix.data) +
                                    col * (is_float(matrix) ? 4 : 2));
  }

  std::conditional_t<kIsWhole, Fragment<uint4, kWords>, Values> held_;
};

}  // namespace torch_ext::rows
