// Segmented transforms. A warp reduces a segment and writes its rows straight away, while they are
// in cache. Only the segments that are cut between shares are reduced ahead, by an earlier launch.
#include "kernels/reduce/segmented/carries.cuh"
#include "kernels/reduce/segmented/cover.cuh"
#include "kernels/reduce/segmented/scan.cuh"
#include "kernels/reduce/segmented/strands.h"

namespace torch_ext::reduce {
namespace {

enum class Phase : uint8_t {
  ReduceCutSegments,
  Write,
  // Keeps every segment's total for the cover kernel.
  ReduceAll,
};

template <class Total>
struct TotalSink {
  Total* totals;
  // Else there is one tile for each warp: that of the chain which begins in its share.
  bool by_segment;

  TX_DEVICE Total* find(const Partition& partition, const Place& place, const Chain& chain) const {
    if (by_segment) return totals + segment_index(partition.segments, place, chain.segment);
    return totals + (place.first_warp + chain.first_share * partition.tiles) * partition.tile_cols;
  }

  TX_DEVICE void operator()(const Partition& partition, const Place& place, const Chain& chain,
                            int col, Total total) const {
    find(partition, place, chain)[col] = total;
  }
};

template <class Total>
struct TransformParams {
  Partition partition;
  TransformArgs args;
  Phase phase;
  Carries<Total> carries;
  TotalSink<Total> sink;
};

// The rows before the first segment and after the last, in even parts for the shares.
template <class Layout, int kInputs, class T>
TX_DEVICE void clear_unused_rows(const Partition& partition, const Place& place,
                                 const Rows<Layout, kInputs>& rows, T* out) {
  const Segments& segments = partition.segments;
  const int64_t before = segments.offsets[0];
  const int64_t used = segments.offsets[segments.count] - before;
  const int row_lanes = kWarpSize >> partition.col_lanes_log2;
  if (!rows.has_cols()) return;
  for (int64_t i = int64_t{place.share} * row_lanes + (lane_id() >> partition.col_lanes_log2);
       i < segments.rows - used; i += int64_t{partition.shares} * row_lanes) {
    const int64_t row = place.outer * segments.rows + (i < before ? i : i + used);
    store_vector(out + row * segments.width + place.first_col + rows.col(),
                 Fragment<T, Layout::kSize>{});
  }
}

template <class Transform, class T>
TX_DEVICE T transformed(Prepared<Transform> prepared, T x, T w) {
  return convert<T>(
      Transform::apply(prepared, convert<ComputeType<T>>(x), convert<ComputeType<T>>(w)));
}

// `prepared` is for each of the lane's columns.
template <class Transform, class Layout, class Fragment>
TX_DEVICE void write_rows(const Rows<Layout, Transform::kInputs>& rows, const Piece& piece,
                          const Fragment& prepared) {
  using T = typename Layout::T;
  rows.for_each(piece, T{}, [&](bool is_inside, int, const auto& x, const auto& w, T* to) {
    if (!is_inside) return;
    store_vector(to, make_fragment<Layout::kSize>(
                         [&](int i) { return transformed<Transform>(prepared[i], x[i], w[i]); }));
  });
}

// The segments of single values that lie wholly in the share. What a segment prepares takes the
// place of its state, and a row finds that at the next mark.
template <class Transform, class Layout>
TX_DEVICE void transform_by_scan(const Partition& partition, const Place& place, const Share& share,
                                 const Rows<Layout, Transform::kInputs>& rows,
                                 const TransformArgs& args) {
  using Operator = typename Transform::Operator;
  using T = typename Layout::T;
  constexpr int kRun = Transform::kInputs == 2 ? 11 : 15;
  using Values = Scan<WindowLayout<T, 0, kRun>, Operator, Transform::kInputs>;
  __shared__ typename Values::Memory memory[kReduceThreads / kWarpSize];
  const Stretch stretch = share.uncut();
  const int64_t first_y = segment_index(partition.segments, place, stretch.first_segment);
  T* const out =
      static_cast<T*>(args.out.data) + place.outer * partition.segments.rows + stretch.row_begin;
  Values values(partition, place, stretch, memory[warp_index() % std::size(memory)], args.x,
                args.w);
  const auto prepared_at = [&](int row) -> auto& {
    return values.template slot<Prepared<Transform>>(row);
  };
  values.run(Operator(args.reduction), Transform::term, [&](const auto& window) {
    window.for_each_ended(1, [&](int segment, int /*col*/, Bounds bounds) {
      if (const int ahead = segment + kSegmentsAhead; args.y && ahead < stretch.segments)
        prefetch_to_l2(static_cast<const char*>(args.y.data) +
                       (first_y + ahead) * size_of(args.y.dtype));
      if (bounds.begin == bounds.end) return;
      prepared_at(bounds.end - 1 - window.begin) =
          Transform::prepare(args.reduction, Operator::widen(values.state_of(bounds, 0), 0),
                             load_segment_values<ComputeType<T>, 1>(args.y, first_y + segment)[0],
                             bounds.end - bounds.begin);
    });
    __syncwarp();
    // Loading them again, from L1, frees their registers for the scan.
    const auto loaded = values.load();
    T* const to = out + window.begin + lane_id();
    int next_mark = -1;
#pragma unroll
    for (int i = kRun - 1; i >= 0; --i) {
      const uint32_t marks = window.marks_from(i * kWarpSize);
      const uint32_t later = marks << lane_id();
      const int own_mark = later != 0 ? i * kWarpSize + lane_id() + __clz(later) : next_mark;
      if (own_mark >= 0)
        to[i * kWarpSize] =
            transformed<Transform>(prepared_at(own_mark), loaded[0][i], loaded[1][i]);
      if (marks != 0) next_mark = i * kWarpSize + __clz(marks);
    }
    if (window.open_since < window.begin) {
      const Piece earlier{0,
                          stretch.row_begin + window.open_since,
                          window.begin - window.open_since,
                          true,
                          5,
                          lane_id()};
      write_rows<Transform>(rows, earlier,
                            Fragment<Prepared<Transform>, 1>{prepared_at(next_mark)});
    }
  });
}

template <class Layout, class Transform>
__global__ void __launch_bounds__(kReduceThreads, Layout::kBlocksPerSm) segment_transform_kernel(
    const __grid_constant__ TransformParams<typename Transform::Operator::Total> params) {
  using Operator = typename Transform::Operator;
  using T = typename Layout::T;
  using Compute = ComputeType<T>;
  constexpr int kSize = Layout::kSize;
  const Partition& partition = params.partition;
  const TransformArgs& args = params.args;
  const int64_t warp = warp_index();
  const Place place(partition, warp);
  wait_for_previous_kernel();
  if (warp >= partition.warps()) return;

  const Share share(partition, place.share);
  const Rows<Layout, Transform::kInputs> rows(partition, place, args.x, args.w, args.out.data);
  const bool writes = Transform::kInputs == 0 || params.phase == Phase::Write;
  if (writes) {
    clear_unused_rows(partition, place, rows, static_cast<T*>(args.out.data));
  } else {
    params.carries.record_chain(share, warp);
  }

  const int64_t first_y =
      segment_index(partition.segments, place, share.first_segment) + rows.col();
  // More rows for each lane would scatter a store over too many cache lines.
  const bool scans = Layout::kSingle && writes;
  const WalkOptions options{.lane_rows = std::min(Layout::kRoundRows, 12),
                            .cut_segments_only = scans || params.phase == Phase::ReduceCutSegments};
  walk<Layout>(partition, share, rows.has_cols(), options, [&](const Piece& piece) {
    const int64_t y_index = first_y + rows.segment_offset(piece);
    const bool is_cut = piece.active && share.is_cut(piece.segment);
    auto totals = make_fragment<kSize>([](int) { return total_identity<Operator>(); });
    if constexpr (Transform::kInputs > 0) {
      if (args.y && piece.active)
        prefetch_to_l2(static_cast<const char*>(args.y.data) + y_index * size_of(args.y.dtype));
      Piece unknown = piece;
      if (writes && is_cut) unknown.rows = 0;
      const auto states = rows.fold(Operator(args.reduction), unknown, Transform::term);
      totals = make_fragment<kSize>([&](int i) { return Operator::widen(states[i], 0); });
      if (!writes) {
        if (!piece.active || piece.row_lane != 0) return;
        if (is_cut)
          return params.carries.template store<Operator>(partition, share, warp, piece.segment,
                                                         rows.col(), states);
#pragma unroll
        for (int i = 0; i < kSize; ++i) params.sink.totals[y_index + i] = totals[i];
        return;
      }
    }
    if (piece.rows == 0) return;

    int64_t length = piece.rows;
    if (is_cut) {
      const Chain chain = share.chain(piece.segment);
      length = chain.rows;
      if constexpr (Transform::kInputs > 0) {
        const auto* found = params.sink.find(partition, place, chain) + rows.col();
        totals = make_fragment<kSize>([&](int i) { return found[i]; });
      }
    }
    const auto y = load_segment_values<Compute, kSize>(args.y, y_index);
    const auto prepared = make_fragment<kSize>(
        [&](int i) { return Transform::prepare(args.reduction, totals[i], y[i], length); });
    write_rows<Transform>(rows, piece, prepared);
  });
  if constexpr (Layout::kSingle) {
    if (scans) transform_by_scan<Transform>(partition, place, share, rows, args);
  }
}

template <class Layout, class Transform>
void run(const Segments& segments, const TransformArgs& args, Context& context) {
  using Total = typename Transform::Operator::Total;
  // A row costs twice what it does in a reduction.
  const Partition partition = make_partition<Layout>(segments, Layout::kSegmentCost / 2, context);
  const bool overlapping = static_cast<bool>(segments.starts);
  TransformParams<Total> params{partition, args, Phase::Write, {}, {nullptr, overlapping}};
  const auto run_phase = [&](Phase phase) {
    params.phase = phase;
    launch(segment_transform_kernel<Layout, Transform>, partition.shape(), params, context);
  };

  if (Transform::kInputs > 0 && (overlapping || partition.shares > 1)) {
    params.carries = Carries<Total>(partition, context);
    params.sink.totals =
        context.allocate_array<Total>(overlapping ? segments.outer * segments.count * segments.width
                                                  : partition.warps() * partition.tile_cols);
    run_phase(overlapping ? Phase::ReduceAll : Phase::ReduceCutSegments);
    combine_chains<typename Transform::Operator>(partition, params.carries, params.sink, context);
  }
  if (!overlapping) return run_phase(Phase::Write);
  if constexpr (Transform::kInputs < 2) {
    launch_cover<Layout, Transform>({segments, args, params.sink.totals}, context);
  }
}

}  // namespace

void segment_transform(const Segments& segments, const TransformArgs& args, Context& context) {
  if (!segments.starts && has_short_strands(segments, args.out.dtype)) {
    return transform_strands(segments, args, context);
  }
  visit_floating(args.out.dtype, [&]<class T>(Type<T>) {
    visit_transform<T>(args.kind, [&]<class Transform>(Type<Transform>) {
      if (has_vectors<T>(segments.width, {args.x, args.w, args.y.data, args.out.data}))
        return run<LaneLayout<T, Columns::Vectors>, Transform>(segments, args, context);
      if constexpr (kScans<T>) {
        if (segments.width == 1)
          return run<LaneLayout<T, Columns::Single>, Transform>(segments, args, context);
      }
      run<LaneLayout<T, Columns::Elements>, Transform>(segments, args, context);
    });
  });
}

}  // namespace torch_ext::reduce
