// The kernels that write an entry for each edge. All edges cost the same, so they need no walk.
#include <bit>

#include "kernels/reduce/edges/kernels.h"
#include "kernels/reduce/segmented/cover.cuh"
#include "kernels/reduce/splitk.h"

namespace torch_ext::reduce {
namespace {

TX_DEVICE int64_t thread_index() { return int64_t{blockIdx.x} * kReduceThreads + threadIdx.x; }

// An item is one head of one edge, or of a few. Where there are too few to fill the GPU, they are
// cut into slices, along `outer` and along the columns. Each slice then has its own dot products.
struct GradientParams {
  EdgeGradient gradient;
  int64_t items;
  int outer_slices, col_slices;
  // The lanes that share one slice of an item.
  int lanes_log2;
};

// What a lane takes, kSize columns at a time.
template <int kSize>
struct Slice {
  bool is_inside;
  int lane, number;
  // The item's edge, or group of edges.
  int64_t group, head;
  int64_t first_outer, first_col, col_end, col_step;

  TX_DEVICE explicit Slice(const GradientParams& params) {
    const Gather& gather = params.gradient.gather;
    const int slices = params.outer_slices * params.col_slices;
    int64_t item = thread_index() >> params.lanes_log2;
    is_inside = item < params.items * slices;
    lane = threadIdx.x & ((1 << params.lanes_log2) - 1);
    number = slices == 1 ? 0 : item / params.items;
    item -= number * params.items;
    group = item / gather.heads;
    head = item - group * gather.heads;
    first_outer = slices == 1 ? 0 : number / params.col_slices;
    const int64_t col_slice = number - first_outer * params.col_slices;
    first_col = head * gather.head_width + ((col_slice << params.lanes_log2) + lane) * kSize;
    col_end = (head + 1) * gather.head_width;
    col_step = int64_t{params.col_slices} * kSize << params.lanes_log2;
  }

  template <class V>
  TX_DEVICE void store_dot(const EdgeGradient& gradient, int64_t edge, V dot) const {
    if (!is_inside || edge >= gradient.edges || lane != 0) return;
    store_results(gradient.out, (number * gradient.edges + edge) * gradient.gather.heads + head,
                  Fragment<V, 1>{dot});
  }
};

// Vectors are for slopes that are given as T.
template <class T, class Transform, int kSize>
TX_DEVICE auto load_prepared(const Buffer& prepared, int64_t index) {
  if constexpr (kSize > 1) {
    return convert_each<ComputeType<T>>(
        load_vector<kSize>(static_cast<const T*>(prepared.data) + index));
  } else if constexpr (Transform::kInputs == 0) {
    return load_segment_values<ComputeType<T>, 1>(prepared, index);
  } else {
    return load_vector<1>(static_cast<const Prepared<Transform>*>(prepared.data) + index);
  }
}

template <class T, class Transform, int kSize>
__global__ void __launch_bounds__(kReduceThreads)
    edge_gradient_kernel(const __grid_constant__ GradientParams params) {
  using V = ComputeType<T>;
  const auto& [gather, slopes, outers, edges, of_weights, out] = params.gradient;
  const Slice<kSize> slice(params);
  const int64_t edge = slice.group;
  const int64_t width = gather.heads * gather.head_width;
  wait_for_previous_kernel();

  Fragment<V, 1> dot{0};
  const int64_t source = slice.is_inside ? gather.source(edge) : -1;
  // The forward pass has refused an edge that is in a segment and has no source.
  if (is_within(source, gather.sources)) {
    const V weight = gather.weight<V>(edge, slice.head);
    for (int64_t outer = slice.first_outer; outer < outers; outer += params.outer_slices) {
      for (int64_t col = slice.first_col; col < slice.col_end; col += slice.col_step) {
        const int64_t at = (outer * gather.sources + source) * width + col;
        Vector<T, kSize> row{};
        if (gather.x) row = Vector<T, kSize>::at(static_cast<const T*>(gather.x.data) + at);
        Fragment<V, kSize> sum{};
        slopes.for_each_segment(edge, [&](int64_t segment) {
          const auto prepared = load_prepared<T, Transform, kSize>(
              slopes.prepared, (outer * slopes.count + segment) * width + col);
          const auto x = convert_each<V>(row.unpack());
#pragma unroll
          for (int i = 0; i < kSize; ++i) {
            const V slope = Transform::apply(prepared[i], weighted(weight, x[i]), 0);
            sum[i] += slope * (of_weights ? x[i] : weight);
          }
        });
        if (!of_weights) store_vector(static_cast<T*>(out.data) + at, convert_each<T>(sum));
#pragma unroll
        for (int i = 0; i < kSize; ++i) dot[0] += sum[i];
      }
    }
  }
  if (!of_weights) return;
  combine_lanes<Sum<V>>(dot, 0, params.lanes_log2);
  slice.store_dot(params.gradient, edge, dot[0]);
}

constexpr int kDotEdges = 4;

// The gradient of the weights of a sum, such as attention's: a dot product for each edge and head.
// A row waits for its index, so a lane takes several edges at once.
template <class T, int kSize>
__global__ void __launch_bounds__(kReduceThreads)
    edge_dot_kernel(const __grid_constant__ GradientParams params) {
  using V = ComputeType<T>;
  const auto& [gather, slopes, outers, edges, of_weights, out] = params.gradient;
  const Slice<kSize> slice(params);
  const int64_t first = slice.group * kDotEdges;
  const uint32_t width = gather.heads * gather.head_width;
  wait_for_previous_kernel();

  const auto ends = make_fragment<kDotEdges>([&](int i) {
    const int64_t edge = min(first + i, edges - 1);
    return Pair<int64_t>{gather.source(edge), slopes.owners[edge]};
  });
  Fragment<V, kDotEdges> dots{};
#pragma unroll 1
  for (int64_t outer = slice.first_outer; outer < outers; outer += params.outer_slices) {
    const T* const x_rows = static_cast<const T*>(gather.x.data) + outer * gather.sources * width;
    const T* const slope_rows =
        static_cast<const T*>(slopes.prepared.data) + outer * slopes.count * width;
#pragma unroll 1
    for (int64_t col = slice.first_col; col < slice.col_end; col += slice.col_step) {
      const auto rows = make_fragment<kDotEdges>([&](int i) {
        const auto [source, owner] = ends[i];
        const auto row_of = [&](const T* rows, uint32_t row) {
          return Vector<T, kSize>::at(rows + col + uint64_t{row} * width);
        };
        Fragment<Vector<T, kSize>, 2> pair{};
        if (is_within(source, gather.sources) && is_within(owner, slopes.count))
          pair = {row_of(x_rows, source), row_of(slope_rows, owner)};
        return pair;
      });
#pragma unroll
      for (int i = 0; i < kDotEdges; ++i) {
        const auto x = convert_each<V>(rows[i][0].unpack());
        const auto slope = convert_each<V>(rows[i][1].unpack());
#pragma unroll
        for (int j = 0; j < kSize; ++j) dots[i] += slope[j] * x[j];
      }
    }
  }
  combine_lanes<Sum<V>>(dots, 0, params.lanes_log2);
#pragma unroll
  for (int i = 0; i < kDotEdges; ++i) slice.store_dot(params.gradient, first + i, dots[i]);
}

// A lane of the kernel takes `size` columns of `edges` edges.
void run(void (*kernel)(GradientParams), int size, int edges, EdgeGradient gradient,
         Context& context) {
  // Twice as many as can be resident, and enough steps for each to pay for finding its place.
  constexpr int64_t kThreadsPerSm = 4096;
  constexpr int64_t kFewestSteps = 4;
  const Gather& gather = gradient.gather;
  const auto lanes = std::clamp<uint64_t>(gather.head_width / size, 1, kWarpSize);
  const int lanes_log2 = std::bit_width(lanes - 1);
  const int64_t items = ceil_div(gradient.edges, edges) * gather.heads;
  const int64_t col_steps = ceil_div(gather.head_width, size << lanes_log2);
  const int64_t most_slices =
      std::max<int64_t>(std::min(context.sm_count() * kThreadsPerSm / (items << lanes_log2),
                                 gradient.outer * col_steps / kFewestSteps),
                        1);
  const int outer_slices = static_cast<int>(std::min(most_slices, gradient.outer));
  const int col_slices = static_cast<int>(most_slices / outer_slices);
  const int64_t slices = outer_slices * col_slices;

  const Buffer out = gradient.out;
  const int64_t dots = gradient.edges * gather.heads;
  const bool has_partials = gradient.of_weights && slices > 1;
  const DType wide = gather.x.dtype == DType::Double ? DType::Double : DType::Float;
  if (has_partials) gradient.out = {context.allocate(slices * dots * size_of(wide)), wide};
  launch(kernel, {ceil_div(items * slices << lanes_log2, kReduceThreads), kReduceThreads},
         {gradient, items, outer_slices, col_slices, lanes_log2}, context);
  if (has_partials) {
    splitk_reduce({1, 1, 1, dots}, {{gradient.out.data, wide, {.col = 1}}, slices, dots},
                  {.out = {out.data, out.dtype, {.col = 1}}}, context);
  }
}

// For each thread, so that their loads are in flight together.
constexpr int kTakenWords = 4;

template <class Word>
__global__ void __launch_bounds__(kReduceThreads) take_rows_kernel(const TakenRows taken) {
  const int64_t words = taken.row_bytes / sizeof(Word);
  const int64_t count = taken.outer * taken.rows * words;
  const int64_t first = int64_t{blockIdx.x} * kTakenWords * kReduceThreads + threadIdx.x;
  wait_for_previous_kernel();
  bool is_valid = true;
  const auto loaded = make_fragment<kTakenWords>([&](int i) {
    const int64_t word = min(first + i * kReduceThreads, count - 1);
    const int64_t row = word / words;
    const int64_t outer = taken.outer == 1 ? 0 : row / taken.rows;
    const int64_t source = taken.index[row - outer * taken.rows];
    is_valid &= is_within(source, taken.sources);
    const int64_t at = (outer * taken.sources + source - row) * words + word;
    return is_valid ? static_cast<const Word*>(taken.from)[at] : Word{};
  });
  TX_DEVICE_CHECK(is_valid, "index must lie within the rows of x");
#pragma unroll
  for (int i = 0; i < kTakenWords; ++i) {
    const int64_t word = first + i * kReduceThreads;
    if (word < count) static_cast<Word*>(taken.to)[word] = loaded[i];
  }
}

}  // namespace

void edge_gradient(const EdgeGradient& gradient, Context& context) {
  const Gather& gather = gradient.gather;
  const Slopes& slopes = gradient.slopes;
  const DType dtype = gradient.of_weights ? gather.x.dtype : gradient.out.dtype;
  visit_floating(dtype, [&]<class T>(Type<T>) {
    constexpr int kSize = kVectorSize<T>;
    const bool has_vectors = gather.head_width % kSize == 0;
    if (slopes.kind == TransformKind::Expand && slopes.prepared.dtype == dtype) {
      if (gradient.of_weights && !slopes.overlap()) {
        return run(has_vectors ? edge_dot_kernel<T, kSize> : edge_dot_kernel<T, 1>,
                   has_vectors ? kSize : 1, kDotEdges, gradient, context);
      }
      if (has_vectors) {
        return run(edge_gradient_kernel<T, Expand<ComputeType<T>>, kSize>, kSize, 1, gradient,
                   context);
      }
    }
    visit_slopes<T>(slopes.kind, [&]<class Transform>(Type<Transform>) {
      run(edge_gradient_kernel<T, Transform, 1>, 1, 1, gradient, context);
    });
  });
}

void take_rows(const TakenRows& taken, const Context& context) {
  const auto bits = reinterpret_cast<uintptr_t>(taken.from) | taken.row_bytes | kVectorBytes;
  const int bytes = static_cast<int>(bits & -bits);
  const auto kernel = bytes == 16  ? take_rows_kernel<Word<16>>
                      : bytes == 8 ? take_rows_kernel<Word<8>>
                      : bytes == 4 ? take_rows_kernel<Word<4>>
                                   : take_rows_kernel<Word<2>>;
  const int64_t words = taken.outer * taken.rows * taken.row_bytes / bytes;
  launch(kernel, {ceil_div(words, kTakenWords * kReduceThreads), kReduceThreads}, taken, context);
}

}  // namespace torch_ext::reduce
