// A lane's access to its columns of the rows of a piece.
#pragma once

#include "kernels/reduce/segmented/walk.cuh"

namespace torch_ext::reduce {

template <class Layout>
class LaneColumns {
 public:
  TX_DEVICE LaneColumns(const Partition& partition, const Place& place)
      : partition_(partition),
        col_((lane_id() & ((1 << Layout::col_lanes_log2(partition)) - 1)) * Layout::kSize),
        has_cols_(Layout::kSingle || col_ < place.cols) {}

  // From the share's first segment to the piece's, in a tensor with an entry for each segment.
  TX_DEVICE int64_t segment_offset(const Piece& piece) const {
    return uint64_t{static_cast<uint32_t>(piece.segment)} * Layout::width(partition_);
  }

  // This lane's first column within the tile.
  TX_DEVICE int col() const { return col_; }
  TX_DEVICE bool has_cols() const { return has_cols_; }

 protected:
  TX_DEVICE const Partition& partition() const { return partition_; }

  template <class Operator, class States>
  TX_DEVICE void combine_row_lanes(States& states, const Piece& piece) const {
    const int low = Layout::col_lanes_log2(partition_);
    combine_lanes<Operator>(states, low, low + piece.row_lanes_log2);
  }

 private:
  const Partition& partition_;
  int col_;
  bool has_cols_;
};

// Calls load(count), then use(count), for a round of rows whose last is number `last`. The count
// is a constant: half a round if that serves every lane.
template <int kRound, class Load, class Use>
TX_DEVICE void in_round(int last, Load load, Use use) {
  constexpr std::integral_constant<int, kRound> kWhole;
  constexpr std::integral_constant<int, kRound / 2> kHalf;
  int is_full = __any_sync(__activemask(), last >= kRound / 2);
  is_full ? load(kWhole) : load(kHalf);
  // Keeps the two branches apart, and so every load ahead of the first use.
  asm volatile("" : "+r"(is_full));
  is_full ? use(kWhole) : use(kHalf);
}

template <class Layout, int kInputs>
class Rows : public LaneColumns<Layout> {
  using T = typename Layout::T;
  static constexpr int kSize = Layout::kSize;

 public:
  using Values = Fragment<T, kSize>;

  TX_DEVICE Rows(const Partition& partition, const Place& place, const void* x,
                 const void* w = nullptr, void* out = nullptr)
      : LaneColumns<Layout>(partition, place),
        corner_(place.outer * partition.segments.outer_stride + place.first_col + this->col()),
        inputs_{static_cast<const T*>(x), static_cast<const T*>(w)},
        out_(static_cast<T*>(out)) {}

  // Calls visit(is_inside, position in the piece, x, w, address in out) for the lane's rows, a
  // round at a time. Past the last row, x and w are `padding`. A fold can thus run without
  // predicates, which would make the compiler put uses between the loads, and stall.
  template <class Visit>
  TX_DEVICE void for_each(const Piece& piece, T padding, Visit visit) const {
    constexpr int kRound = Layout::kRoundRows / (kInputs == 2 ? 2 : 1);
    const auto padded = Vector<T, kSize>::of(make_fragment<kSize>([&](int) { return padding; }));
    const uint32_t row_step = Layout::row_step(this->partition());
    const int64_t step = uint64_t{row_step} << piece.row_lanes_log2;
    int64_t index =
        corner_ + piece.offset + uint64_t{row_step} * static_cast<uint32_t>(piece.row_lane);
    int position = piece.row_lane;
#pragma unroll 1
    for (int last = (piece.rows - 1 - piece.row_lane) >> piece.row_lanes_log2; last >= 0;
         last -= kRound) {
      Vector<T, kSize> loaded[2][kRound];
      const auto load_rows = [&](int count) {
#pragma unroll
        for (int input = 0; input < 2; ++input) {
          const T* from = inputs_[input] + index;
#pragma unroll
          for (int i = 0; i < count; ++i, from = advance(from, step)) {
            loaded[input][i] = padded;
            if (input < kInputs && i <= last) loaded[input][i] = Vector<T, kSize>::at(from);
          }
        }
      };
      const auto visit_rows = [&](int count) {
        T* to = out_ + index;
#pragma unroll
        for (int i = 0; i < count; ++i, to = advance(to, step)) {
          visit(i <= last, position + (i << piece.row_lanes_log2), loaded[0][i].unpack(),
                loaded[1][i].unpack(), to);
        }
      };
      in_round<kRound>(last, load_rows, visit_rows);
      index += step * kRound;
      position += kRound << piece.row_lanes_log2;
    }
  }

  // The state of the piece's term(x, w), in all of its lanes.
  template <class Operator, class Term>
  TX_DEVICE auto fold(const Operator& op, const Piece& piece, Term term) const {
    auto states = make_fragment<kSize>([](int) { return Operator::identity(); });
    for_each(piece, convert<T>(op.neutral()),
             [&](bool, int position, const Values& x, const Values& w, T*) {
               using Value = typename Operator::Value;
#pragma unroll
               for (int i = 0; i < kSize; ++i) {
                 states[i] =
                     op.fold(states[i], term(convert<Value>(x[i]), convert<Value>(w[i])), position);
               }
             });
    this->template combine_row_lanes<Operator>(states, piece);
    return states;
  }

 private:
  int64_t corner_;
  const T* inputs_[2];
  T* out_;
};

template <class T>
bool has_vectors(int64_t width, std::initializer_list<const void*> pointers) {
  const auto aligned = [](const void* pointer) { return is_aligned(pointer, kVectorBytes); };
  return width % kVectorSize<T> == 0 && std::ranges::all_of(pointers, aligned);
}

// The index, in an [outer, count, width] tensor, of a tile's first column.
TX_DEVICE int64_t segment_index(const Segments& segments, const Place& place, int64_t segment) {
  return (place.outer * segments.count + segment) * segments.width + place.first_col;
}

}  // namespace torch_ext::reduce
