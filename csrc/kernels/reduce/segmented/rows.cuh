// A lane's access to its columns of the rows of a piece.
#pragma once

#include "kernels/reduce/segmented/walk.cuh"

namespace torch_ext::reduce {

template <class T, int kSize, int kInputs>
class Rows {
 public:
  using Values = Fragment<T, kSize>;

  TX_DEVICE Rows(const Partition& partition, const Place& place, const void* x, const void* w)
      : partition_(partition),
        col_((lane_id() & ((1 << partition.col_lanes_log2) - 1)) * kSize),
        has_cols_(col_ < place.cols),
        corner_(place.outer * partition.segments.rows * partition.segments.width + place.first_col + col_),
        inputs_{static_cast<const T*>(x), static_cast<const T*>(w)} {}

  // This lane's first column within the tile.
  TX_DEVICE int col() const { return col_; }
  TX_DEVICE bool has_cols() const { return has_cols_; }

  // Calls visit(position in the piece, index of the element, x, w) for each of the lane's rows.
  template <bool kPrefetch, class Visit>
  TX_DEVICE void for_each(const Piece& piece, Visit visit) const {
    constexpr int kRound = kInputs == 2 && kSize > 1 ? kLoadsInFlight / 2 : kLoadsInFlight;
    const Segments& segments = partition_.segments;
    const uint32_t step = static_cast<uint32_t>(segments.width) << piece.row_lanes_log2;
    int64_t index = corner_ + (piece.first_row + piece.row_lane) * static_cast<uint32_t>(segments.width);
#pragma unroll 1
    for (int row = piece.row_lane; row < piece.rows; row += kRound << piece.row_lanes_log2) {
      const int left = (piece.rows - row - 1) >> piece.row_lanes_log2;
      Vector<T, kSize> loaded[2][kRound] = {};
#pragma unroll
      for (int input = 0; input < kInputs; ++input) {
        const T* first = inputs_[input] + index;
#pragma unroll
        for (int i = 0; i < kRound; ++i) {
          if (i <= left) loaded[input][i] = Vector<T, kSize>::at(first + uint64_t{step} * i);
        }
      }
      if constexpr (kPrefetch && kSize == 1) prefetch(index);
#pragma unroll
      for (int i = 0; i < kRound; ++i) {
        if (i <= left) {
          visit(row + (i << piece.row_lanes_log2), index + uint64_t{step} * i, loaded[0][i].unpack(), loaded[1][i].unpack());
        }
      }
      index += uint64_t{step} * kRound;
    }
  }

  // The state of the piece's term(x, w), in all of its lanes.
  template <class Operator, class Term>
  TX_DEVICE auto fold(const Operator& op, const Piece& piece, Term term) const {
    auto states = make_fragment<kSize>([](int) { return Operator::identity(); });
    for_each<true>(piece, [&](int position, int64_t, const Values& x, const Values& w) {
      using Value = typename Operator::Value;
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        states[i] = op.fold(states[i], term(convert<Value>(x[i]), convert<Value>(w[i])), position);
      }
    });
    combine_lanes<Operator>(states, partition_.col_lanes_log2, partition_.col_lanes_log2 + piece.row_lanes_log2);
    return states;
  }

 private:
  TX_DEVICE void prefetch(int64_t index) const {
    const Segments& segments = partition_.segments;
    const int64_t ahead = index * sizeof(T) + partition_.prefetch_distance;
    const int64_t end = segments.outer * segments.rows * segments.width * sizeof(T);
    if (lane_id() != 0 || partition_.prefetch_bytes == 0 || ahead + partition_.prefetch_bytes > end) return;
#pragma unroll
    for (int input = 0; input < kInputs; ++input) {
      const uintptr_t address = reinterpret_cast<uintptr_t>(inputs_[input]) + ahead;
      prefetch_range_to_l2(reinterpret_cast<const void*>(address / kVectorBytes * kVectorBytes), partition_.prefetch_bytes);
    }
  }

  const Partition& partition_;
  int col_;
  bool has_cols_;
  int64_t corner_;
  const T* inputs_[2];
};

// Calls visit(size) with the number of columns, as a constant, that a lane can load at once.
template <class T, class Visit>
void visit_lane_size(int64_t width, std::initializer_list<const void*> pointers, Visit visit) {
  const auto aligned = [](const void* pointer) { return is_aligned(pointer, kVectorBytes); };
  if (width % kVectorSize<T> == 0 && std::ranges::all_of(pointers, aligned)) {
    visit(std::integral_constant<int, kVectorSize<T>>{});
  } else {
    visit(std::integral_constant<int, 1>{});
  }
}

// The index, in an [outer, count, width] tensor, of a tile's first column.
TX_DEVICE int64_t segment_index(const Segments& segments, const Place& place, int64_t segment) {
  return (place.outer * segments.count + segment) * segments.width + place.first_col;
}

}  // namespace torch_ext::reduce
