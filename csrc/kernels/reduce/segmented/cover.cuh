// A transform over segments that may overlap. Each thread owns a few columns of a few rows, and
// adds up the segments that hold them, which needs no atomics.
#pragma once

#include "kernels/reduce/segmented/partition.cuh"

namespace torch_ext::reduce {

// The transform's y for kSize columns of one segment.
template <class Compute, int kSize>
TX_DEVICE Fragment<Compute, kSize> load_segment_values(const Buffer& y, int64_t index) {
  if (!y) return make_fragment<kSize>([](int) { return Compute{1}; });
  return visit_floating(y.dtype, [&]<class T>(Type<T>) {
    return convert_each<Compute>(load_vector<kSize>(static_cast<const T*>(y.data) + index));
  });
}

template <class Transform>
struct CoverParams {
  Segments segments;
  TransformArgs args;
  // [outer, count, width], unless the transform reduces nothing.
  const typename Transform::Operator::Total* totals;
  double segments_per_row =
      static_cast<double>(segments.count) / static_cast<double>(segments.rows);
};

// So many rows share one search.
inline constexpr int kCoverRows = 8;

template <class T, int kSize, class Transform>
__global__ void __launch_bounds__(kReduceThreads)
    cover_kernel(const __grid_constant__ CoverParams<Transform> params) {
  using Compute = ComputeType<T>;
  const auto& [segments, args, totals, segments_per_row] = params;
  int64_t outer = int64_t{blockIdx.x} * kReduceThreads + threadIdx.x;
  const int64_t col = pop_digit(outer, segments.width / kSize) * kSize;
  const int64_t first = pop_digit(outer, ceil_div(segments.rows, kCoverRows)) * kCoverRows;
  const int rows = min(segments.rows - first, int64_t{kCoverRows});
  const int64_t corner = (outer * segments.rows + first) * segments.width + col;
  wait_for_previous_kernel();
  if (outer >= segments.outer) return;

  const auto x = make_fragment<kCoverRows>([&](int i) {
    if (Transform::kInputs == 0 || i >= rows) return Vector<T, kSize>{};
    return Vector<T, kSize>::at(static_cast<const T*>(args.x) + corner + i * segments.width);
  });
  Fragment<Fragment<Compute, kSize>, kCoverRows> sums{};
  const auto add_segment = [&](int64_t segment, int64_t start, int64_t end) {
    const int64_t at = (outer * segments.count + segment) * segments.width + col;
    const auto y = load_segment_values<Compute, kSize>(args.y, at);
    const auto prepared = make_fragment<kSize>([&](int j) {
      const auto total =
          Transform::kInputs > 0 ? totals[at + j] : total_identity<typename Transform::Operator>();
      return Transform::prepare(args.reduction, total, y[j], end - start);
    });
    const int own_start = max(start - first, int64_t{0});
    const int own_end = min(end - first, int64_t{kCoverRows});
#pragma unroll
    for (int i = 0; i < kCoverRows; ++i) {
      if (i < own_start || i >= own_end) continue;
      const auto values = convert_each<Compute>(x[i].unpack());
#pragma unroll
      for (int j = 0; j < kSize; ++j) sums[i][j] += Transform::apply(prepared[j], values[j], 0);
    }
  };
  // The segments of a padded batch start evenly apart.
  const int64_t last = first + rows - 1;
  const auto guess = static_cast<int64_t>((last + 0.5) * segments_per_row) + 1;
  args.cover.for_each(first, last, add_segment, min(guess, args.cover.count));
#pragma unroll
  for (int i = 0; i < kCoverRows; ++i) {
    if (i >= rows) break;
    store_vector(static_cast<T*>(args.out.data) + corner + i * segments.width,
                 convert_each<T>(sums[i]));
  }
}

template <class Layout, class Transform>
void launch_cover(const CoverParams<Transform>& params, const Context& context) {
  // A whole vector of 16-bit values would take too many registers.
  constexpr int kSize = std::min(Layout::kSize, 4);
  const Segments& all = params.segments;
  const int64_t threads = all.outer * ceil_div(all.rows, kCoverRows) * (all.width / kSize);
  launch(cover_kernel<typename Layout::T, kSize, Transform>,
         {ceil_div(threads, kReduceThreads), kReduceThreads}, params, context);
}

}  // namespace torch_ext::reduce
