// Rows that are found through an index and weighted, as a source of the segmented reduction.
#pragma once

#include "kernels/reduce/edges/kernels.h"
#include "kernels/reduce/segmented/reduce.cuh"

namespace torch_ext::reduce {

// A row waits for its index, so more warps with shorter rounds hide more than rows in order need.
template <class Element, Columns kColumns, int kBlocks, int kRound = kLoadsInFlight>
struct EdgeLayout : LaneLayout<Element, kColumns> {
  static constexpr int kBlocksPerSm = kBlocks;
  static constexpr int kRoundRows = kRound;
  static constexpr int kSegmentCost = 4;

  // A piece's offset counts edges.
  TX_DEVICE static uint32_t row_step(const Partition& /*partition*/) { return 1; }
};

template <class RowLayout, bool kWeighted = true>
class GatheredRows : public LaneColumns<RowLayout> {
 public:
  using Layout = RowLayout;
  using Args = Gather;

  TX_DEVICE GatheredRows(const Partition& partition, const Place& place, const Share& /*share*/,
                         const Gather& gather)
      : LaneColumns<Layout>(partition, place),
        gather_(gather),
        corner_(static_cast<const T*>(gather.x.data) +
                place.outer * gather.sources * partition.segments.width + place.first_col +
                this->col()),
        head_((place.first_col + this->col()) / gather.head_width) {}

  template <class Operator>
  TX_DEVICE auto fold(const Operator& op, const Piece& piece) {
    using Value = typename Operator::Value;
    const T padding = convert<T>(op.neutral());
    const auto padded = Vector<T, kSize>::of(make_fragment<kSize>([&](int) { return padding; }));
    const uint32_t width = Layout::width(this->partition());
    const int log2 = piece.row_lanes_log2;
    const auto identities = make_fragment<kSize>([](int) { return Operator::identity(); });
    auto states = identities;
    int position = piece.row_lane;
#pragma unroll 1
    for (int last = (piece.rows - 1 - piece.row_lane) >> log2; last >= 0; last -= kRound) {
      const uint32_t first = piece.offset + position;
      Vector<T, kSize> loaded[kRound];
      Weight weights[kRound];
      const auto load_rows = [&]<int kCount>(std::integral_constant<int, kCount>) {
        const auto sources = load_sources<kCount>(first, log2, last);
        uint32_t greatest = 0;
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          greatest = max(greatest, sources[i]);
          loaded[i] = padded;
          if (i <= last && sources[i] < static_cast<uint32_t>(gather_.sources))
            loaded[i] =
                Vector<T, kSize>::at(row_address(corner_, sources[i], width * uint32_t{sizeof(T)}));
        }
        rows_needed_ = max(rows_needed_, min(greatest, ~1U) + 1);
#pragma unroll
        for (int i = 0; i < kCount; ++i) weights[i] = 1;
        if (kWeighted && gather_.weights != nullptr) {
          const Weight* from =
              static_cast<const Weight*>(gather_.weights) + first * gather_.heads + head_;
#pragma unroll
          for (int i = 0; i < kCount; ++i, from = advance(from, gather_.heads << log2)) {
            if (i <= last) weights[i] = *from;
          }
        }
      };
      const auto fold_rows = [&]<int kCount>(std::integral_constant<int, kCount>) {
        // Edges repeat a row, and then the errors of one long sum add up instead of cancelling.
        constexpr bool kSumsRoundApart = std::is_same_v<Operator, Sum<float>>;
        auto round = kSumsRoundApart ? identities : states;
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          const auto x = convert_each<Value>(loaded[i].unpack());
#pragma unroll
          for (int col = 0; col < kSize; ++col) {
            round[col] =
                op.fold(round[col], term<Operator>(weights[i], x[col]), position + (i << log2));
          }
        }
        if constexpr (kSumsRoundApart) {
#pragma unroll
          for (int col = 0; col < kSize; ++col) round[col] += states[col];
        }
        states = round;
      };
      prefetch_sources(first);
      in_round<kRound>(last, load_rows, fold_rows);
      position += kRound << log2;
    }
    this->template combine_row_lanes<Operator>(states, piece);
    return states;
  }

  TX_DEVICE void check() const {
    TX_DEVICE_CHECK(rows_needed_ <= gather_.sources, "index must lie within the rows of x");
  }

 private:
  using T = typename Layout::T;
  using Weight = ComputeType<T>;
  static constexpr int kSize = Layout::kSize;
  static constexpr int kRound = Layout::kRoundRows;

  template <class Operator, class Value>
  TX_DEVICE static Value term(Weight weight, Value x) {
    if constexpr (!kWeighted) return x;
    // No gradient looks for the terms of a sum, so they may fuse with the addition.
    if constexpr (std::is_same_v<Operator, Sum<float>>) return weight * x;
    return weighted<Value>(weight, x);
  }

  // Of the edges first, first + (1 << log2), ..., and 0 past number `last`.
  template <int kCount>
  TX_DEVICE Fragment<uint32_t, kCount> load_sources(uint32_t first, int log2, int last) {
    const auto load_from = [&]<class Entry>(const Entry* from) {
      from += first;
      return make_fragment<kCount>([&](int i) {
        const Entry entry = i <= last ? *from : 0;
        from = advance(from, uint32_t{1} << log2);
        return entry;
      });
    };
    if (!gather_.index)
      return make_fragment<kCount>([&](int i) { return i <= last ? first + (i << log2) : 0; });
    if (gather_.index.dtype == DType::Int32)
      return load_from(static_cast<const uint32_t*>(gather_.index.data));
    const auto entries = load_from(static_cast<const uint64_t*>(gather_.index.data));
    uint64_t all_bits = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) all_bits |= entries[i];
    if (all_bits >> 32 != 0) rows_needed_ = ~0U;
    return make_fragment<kCount>([&](int i) { return static_cast<uint32_t>(entries[i]); });
  }

  // The index is read in order, and a miss would stand before every load of a row.
  TX_DEVICE void prefetch_sources(uint32_t first) const {
    const Partition& partition = this->partition();
    const uint32_t ahead = first + (8 * kRound * kWarpSize >> Layout::col_lanes_log2(partition));
    if (gather_.index && ahead < static_cast<uint32_t>(partition.segments.rows)) {
      prefetch_to_l2(gather_.index.address(ahead));
    }
  }

  const Gather& gather_;
  const T* corner_;
  uint32_t head_;
  // By the entries of the index so far, which are read as unsigned.
  uint32_t rows_needed_ = 0;
};

// Only the operators and types of training get a kernel for vectors, to keep the build short.
template <class T, class Operator>
inline constexpr bool kGathersVectors = std::is_same_v<ComputeType<T>, float> &&
                                        (std::is_same_v<Operator, Sum<float>> ||
                                         std::is_same_v<Operator, Extreme<float>> ||
                                         std::is_base_of_v<TaggedExtreme<float>, Operator>);

template <class T, class Operator, class Sink>
void reduce_gathered(const Segments& segments, const Gather& gather, const Sink& sink,
                     Context& context) {
  const auto run = [&]<Columns kColumns, int kBlocks>() {
    // A plain sum is most of all calls, and leaves registers for longer rounds.
    if constexpr (std::is_same_v<Operator, Sum<float>>) {
      if (gather.weights == nullptr) {
        constexpr int kRound = kColumns == Columns::Vectors ? 8 : 16;
        return reduce_segments<GatheredRows<EdgeLayout<T, kColumns, 3, kRound>, false>, Operator>(
            segments, gather, sink, context);
      }
    }
    reduce_segments<GatheredRows<EdgeLayout<T, kColumns, kBlocks>>, Operator>(segments, gather,
                                                                              sink, context);
  };
  if constexpr (kGathersVectors<T, Operator>) {
    constexpr size_t kStateBytes = kVectorSize<T> * sizeof(typename Operator::Local);
    if (gather.head_width % kVectorSize<T> == 0)
      return run.template operator()<Columns::Vectors, (kStateBytes > 32 ? 2 : 3)>();
  }
  run.template operator()<Columns::Elements, sizeof(T) == 8 ? 2 : 4>();
}

}  // namespace torch_ext::reduce
