// The gradient of x through any reduction, in two walks: one over the segments leaves what their
// terms' gradients depend on, and one over the edges of each source adds these up.
#include "kernels/reduce/edges/gathered_rows.cuh"
#include "kernels/reduce/segmented/cover.cuh"

namespace torch_ext::reduce {
namespace {

template <class Transform>
struct PreparedSink {
  Reduction reduction;
  Buffer grad;
  Prepared<Transform>* out;

  template <int kSize, class TotalOf>
  TX_DEVICE void store(int64_t index, int64_t rows, TotalOf total_of) const {
    const auto y = load_segment_values<typename Transform::Operator::Value, kSize>(grad, index);
    store_vector(out + index, make_fragment<kSize>([&](int i) {
                   return Transform::prepare(reduction, total_of(i), y[i], rows);
                 }));
  }
};

struct SlopeArgs {
  Gather gather;
  Slopes slopes;
};

// The gradients that a row of x gets from its edges, as a source of the segmented reduction.
template <class RowLayout, class Transform>
class SlopeRows : public LaneColumns<RowLayout> {
  using V = typename RowLayout::T;
  static constexpr int kSize = RowLayout::kSize;

 public:
  using Layout = RowLayout;
  using Args = SlopeArgs;

  TX_DEVICE SlopeRows(const Partition& partition, const Place& place, const Share& share,
                      const Args& args)
      : SlopeRows::LaneColumns(partition, place),
        args_(args),
        first_x_(segment_index(partition.segments, place, share.first_segment) + this->col()),
        corner_(static_cast<const Prepared<Transform>*>(args.slopes.prepared.data) +
                place.outer * args.slopes.count * partition.segments.width + place.first_col +
                this->col()),
        head_((place.first_col + this->col()) / args.gather.head_width) {}

  TX_DEVICE Fragment<V, kSize> fold(const Sum<V>& /*op*/, const Piece& piece) const {
    const auto& [gather, slopes] = args_;
    const uint32_t width = Layout::width(this->partition());
    Fragment<V, kSize> x{}, sum{};
    if (Transform::kInputs > 0 && piece.rows > 0)
      x = load_segment_values<V, kSize>(gather.x, first_x_ + this->segment_offset(piece));
    const auto load = [&](uint32_t segment) {
      return load_vector<kSize>(corner_ + uint64_t{segment} * width);
    };
    const auto add = [&](const Fragment<Prepared<Transform>, kSize>& prepared, V weight) {
#pragma unroll
      for (int i = 0; i < kSize; ++i)
        sum[i] += weight * Transform::apply(prepared[i], weighted(weight, x[i]), 0);
    };
    const uint32_t end = piece.offset + piece.rows;
    const int step = 1 << piece.row_lanes_log2;
    uint32_t first = piece.offset + piece.row_lane;
    for (; slopes.overlap() && first < end; first += step) {
      slopes.for_each_segment(
          first, [&](int64_t segment) { add(load(segment), gather.weight<V>(first, head_)); });
    }
    constexpr int kRound = Layout::kRoundRows;
#pragma unroll 1
    for (; first < end; first += kRound * step) {
      const auto segments = make_fragment<kRound>([&](int i) {
        const uint32_t edge = first + i * step;
        return edge < end ? static_cast<const int32_t*>(slopes.owners.data)[edge] : -1;
      });
      const auto weights = make_fragment<kRound>(
          [&](int i) { return gather.weight<V>(min(first + i * step, end - 1), head_); });
      const auto prepared = make_fragment<kRound>([&](int i) { return load(max(segments[i], 0)); });
#pragma unroll
      for (int i = 0; i < kRound; ++i) {
        if (segments[i] >= 0) add(prepared[i], weights[i]);
      }
    }
    this->template combine_row_lanes<Sum<V>>(sum, piece);
    return sum;
  }

  TX_DEVICE void check() const {}

 private:
  const Args& args_;
  int64_t first_x_;
  const Prepared<Transform>* corner_;
  uint32_t head_;
};

}  // namespace

void prepare_slopes(const Segments& segments, const Gather& gather, const Reduction& reduction,
                    const Buffer& grad, const Slopes& slopes, Context& context) {
  visit_floating(gather.x.dtype, [&]<class T>(Type<T>) {
    visit_slopes<T>(slopes.kind, [&]<class Transform>(Type<Transform>) {
      if constexpr (Transform::kInputs > 0) {
        const PreparedSink<Transform> sink{reduction, grad,
                                           static_cast<Prepared<Transform>*>(slopes.prepared.data)};
        reduce_gathered<T, typename Transform::Operator>(segments, gather, sink, context);
      }
    });
  });
}

void source_gradient(const Segments& segments, const Gather& gather, const Slopes& slopes,
                     const Buffer& out, Context& context) {
  visit_floating(out.dtype, [&]<class T>(Type<T>) {
    using V = ComputeType<T>;
    visit_slopes<T>(slopes.kind, [&]<class Transform>(Type<Transform>) {
      const auto run = [&]<class Layout>(Layout) {
        reduce_segments<SlopeRows<Layout, Transform>, Sum<V>>(segments, {gather, slopes},
                                                              ResultSink<Sum<V>>{{}, out}, context);
      };
      if constexpr (std::is_same_v<Transform, ExtremeGradient<float>>) {
        if (gather.head_width % kVectorSize<T> == 0)
          return run(EdgeLayout<V, Columns::Vectors, 3, kLoadsInFlight / 2>{});
      }
      run(EdgeLayout < V, Columns::Elements, sizeof(V) == 8 ? 2 : 3 > {});
    });
  });
}

}  // namespace torch_ext::reduce
