// A block copies whole strands to shared memory. A few neighbouring lanes then take one item: one
// column of one segment of one strand.
#include "kernels/core/divisor.h"
#include "kernels/reduce/segmented/cover.cuh"
#include "kernels/reduce/segmented/stored.cuh"
#include "kernels/reduce/segmented/strands.h"

namespace torch_ext::reduce {
namespace {

constexpr int kBlocksPerSm = 6;
// The kernels are bound by instructions, so a tile with no more values has a shorter copy.
constexpr int kFewValues = 4 * kReduceThreads;

constexpr int tile_values(int bytes_each) { return 16384 / std::max(bytes_each, 4); }

// Integers may be widened to 64 bits.
int tile_values(DType dtype) { return tile_values(dtype == DType::Int32 ? 8 : size_of(dtype)); }

struct StrandParams {
  Segments segments;
  // Of a reduction, only the reduction, x and out.
  TransformArgs args;
  // If it has an x, the segments run along its edges.
  Gather gather;
  DType dtype;
  int strands_per_block, lanes_log2;
  Divisor strand, width, count;
};

template <class V>
class Tile {
  static constexpr int kValues = tile_values(sizeof(V));

 public:
  // The padding spreads any small stride over the banks.
  TX_DEVICE V& operator[](unsigned i) { return values_[i + i / kWarpSize]; }

  TX_DEVICE void load(const void* data, DType dtype, int64_t first, int count) {
    visit_copy(dtype, count, [&]<int kPerThread, class T>(Type<T>) {
      const T* own = static_cast<const T*>(data) + first + threadIdx.x;
      const auto loaded = make_fragment<kPerThread>(
          [&](int i) { return index(i) < count ? own[i * kReduceThreads] : T{}; });
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) at(i) = convert<V>(loaded[i]);
    });
  }

  TX_DEVICE void store(const Buffer& out, int64_t first, int count) {
    visit_copy(out.dtype, count, [&]<int kPerThread, class T>(Type<T>) {
      T* own = static_cast<T*>(out.data) + first + threadIdx.x;
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) {
        if (index(i) < count) own[i * kReduceThreads] = convert<T>(at(i));
      }
    });
  }

 private:
  template <class Visit>
  TX_DEVICE static void visit_copy(DType dtype, int count, Visit visit) {
    visit_stored<V>(dtype, [&](auto type) {
      if (count <= kFewValues) return visit.template operator()<kFewValues / kReduceThreads>(type);
      visit.template operator()<kValues / kReduceThreads>(type);
    });
  }

  TX_DEVICE static int index(int i) { return threadIdx.x + i * kReduceThreads; }
  TX_DEVICE V& at(int i) {
    return (&(*this)[threadIdx.x])[i * (kReduceThreads + kReduceThreads / kWarpSize)];
  }

  V values_[kValues + kValues / kWarpSize];
};

// One lane's view of an item.
struct Item {
  // Among the block's results.
  int index;
  // Of its first row in the tile.
  int first;
  // The number of that row.
  int start;
  int rows, lane;
  bool is_inside;
};

class Strands {
 public:
  TX_DEVICE explicit Strands(const StrandParams& params)
      : params_(params),
        first_(int64_t{blockIdx.x} * params.strands_per_block),
        count_(min(params.segments.outer - first_, int64_t{params.strands_per_block})) {}

  TX_DEVICE int64_t first_value() const { return first_ * params_.strand.value(); }
  TX_DEVICE int values() const { return count_ * params_.strand.value(); }
  TX_DEVICE int64_t first_result() const { return first_ * items_each(); }

  // Calls visit(item) with all lanes.
  template <class Visit>
  TX_DEVICE void for_each_item(Visit visit) const {
    const Segments& all = params_.segments;
    const int items = count_ * items_each();
    bool is_valid = true;
#pragma unroll 1
    for (int first = 0; first < items; first += kReduceThreads >> params_.lanes_log2) {
      const int index = first + (threadIdx.x >> params_.lanes_log2);
      const int line = index / params_.width;
      const int segment = line % params_.count;
      const auto [begin, end] = all.offsets.pair(segment);
      const int64_t start = all.starts ? all.starts[segment] : begin;
      is_valid &= 0 <= begin && begin <= end && 0 <= start && start <= all.rows - (end - begin);
      visit(Item{index,
                 line / params_.count * params_.strand.value() +
                     static_cast<int>(start) * params_.width.value() + index % params_.width,
                 static_cast<int>(start),
                 is_valid && index < items ? static_cast<int>(end - begin) : 0,
                 static_cast<int>(threadIdx.x) & (lanes() - 1), index < items});
    }
    TX_DEVICE_CHECK(is_valid, "segments must be in order and lie within the rows");
  }

  // Calls visit(index in the tile, row of the item) for the lane's rows.
  template <class Visit>
  TX_DEVICE void for_each_row(const Item& item, Visit visit) const {
#pragma unroll 1
    for (int row = item.lane; row < item.rows; row += lanes()) {
      visit(item.first + row * params_.width.value(), row);
    }
  }

  // Of term(index in the tile, row of the item), in all of the item's lanes.
  template <class Operator, class Term>
  TX_DEVICE auto total(const Item& item, Term term) const {
    const Operator op(params_.args.reduction);
    Fragment<typename Operator::Local, 1> state{Operator::identity()};
    for_each_row(item, [&](int i, int row) { state[0] = op.fold(state[0], term(i, row), row); });
    combine_lanes<Operator>(state, 0, params_.lanes_log2);
    return Operator::widen(state[0], 0);
  }

 private:
  TX_DEVICE int lanes() const { return 1 << params_.lanes_log2; }
  TX_DEVICE int items_each() const { return params_.count.value() * params_.width.value(); }

  const StrandParams& params_;
  int64_t first_;
  int count_;
};

// Weights have the type that x is stored in, or fp32 beside 16 bits.
template <class V>
TX_DEVICE V weight_of(const Gather& gather, int edge, int head) {
  if (std::is_integral_v<V> && gather.x.dtype == DType::Int32)
    return gather.weight<int32_t>(edge, head);
  return gather.weight<V>(edge, head);
}

template <class Operator>
__global__ void __launch_bounds__(kReduceThreads, kBlocksPerSm)
    reduce_strands_kernel(const __grid_constant__ StrandParams params) {
  using V = typename Operator::Value;
  __shared__ Tile<V> x;
  const TransformArgs& args = params.args;
  const Gather& gather = params.gather;
  bool is_valid = true;
  const Strands strands(params);
  wait_for_previous_kernel();
  x.load(args.x, params.dtype, strands.first_value(), strands.values());
  __syncthreads();
  strands.for_each_item([&](const Item& item) {
    const int head = gather.x ? item.index % params.width / static_cast<int>(gather.head_width) : 0;
    const auto gathered = [&](int i, int row) {
      const int edge = item.start + row;
      const int64_t source = gather.source(edge);
      is_valid &= is_within(source, gather.sources);
      if (!is_valid) return V{};
      const V value = x[i + (static_cast<int>(source) - edge) * params.width.value()];
      return weighted(weight_of<V>(gather, edge, head), value);
    };
    const auto total = gather.x ? strands.total<Operator>(item, gathered)
                                : strands.total<Operator>(item, [&](int i, int) { return x[i]; });
    if (!item.is_inside || item.lane != 0) return;
    store_results(args.out, strands.first_result() + item.index, make_fragment<1>([&](int) {
                    return result_of<Operator>(args.reduction, total, item.rows);
                  }));
  });
  TX_DEVICE_CHECK(is_valid, "index must lie within the rows of x");
}

// Each result takes the place of its x.
template <class Transform>
__global__ void __launch_bounds__(kReduceThreads, kBlocksPerSm)
    transform_strands_kernel(const __grid_constant__ StrandParams params) {
  using Operator = typename Transform::Operator;
  using V = typename Operator::Value;
  __shared__ Tile<V> tiles[std::max(Transform::kInputs, 1)];
  Tile<V>& x = tiles[0];
  Tile<V>& w = tiles[std::size(tiles) - 1];
  const TransformArgs& args = params.args;
  const Strands strands(params);
  wait_for_previous_kernel();
  // Loaded here, they bring the offsets into L1 while the values come.
  const Segments& all = params.segments;
  const Pair<int64_t> ends{all.offsets[0], all.offsets[all.count]};
  if (Transform::kInputs > 0) x.load(args.x, params.dtype, strands.first_value(), strands.values());
  if (Transform::kInputs > 1) w.load(args.w, params.dtype, strands.first_value(), strands.values());
  __syncthreads();
  strands.for_each_item([&](const Item& item) {
    const V y = item.is_inside
                    ? load_segment_values<V, 1>(args.y, strands.first_result() + item.index)[0]
                    : 0;
    auto total = total_identity<Operator>();
    if constexpr (Transform::kInputs > 0) {
      total =
          strands.total<Operator>(item, [&](int i, int) { return Transform::term(x[i], w[i]); });
    }
    const auto prepared = Transform::prepare(args.reduction, total, y, item.rows);
    strands.for_each_row(item, [&](int i, int) { x[i] = Transform::apply(prepared, x[i], w[i]); });
  });

  const int begin = static_cast<int>(ends.first) * params.width.value();
  const int end = static_cast<int>(ends.second) * params.width.value();
  if (end - begin < params.strand.value()) {
    for (int i = threadIdx.x; i < strands.values(); i += kReduceThreads) {
      if (const int place = i % params.strand; place < begin || place >= end) x[i] = 0;
    }
  }
  __syncthreads();
  x.store(args.out, strands.first_value(), strands.values());
}

void launch_strands(void (*kernel)(StrandParams), const Segments& segments,
                    const TransformArgs& args, const Gather& gather, DType dtype,
                    const Context& context) {
  const int64_t count = segments.count;
  const int64_t outer = segments.outer;
  const int64_t rows = segments.rows;
  const int64_t stored_rows = gather.x ? gather.sources : rows;
  const int64_t width = segments.width;
  // In whole waves, since a block's time is mostly latency.
  const int64_t fewest_blocks =
      ceil_div(outer, tile_values(dtype) / (std::max({rows, stored_rows, count}) * width));
  const int64_t per_sm = std::min<int64_t>(
      ceil_div(outer * rows * width, int64_t{kFewValues} * context.sm_count()), kBlocksPerSm);
  const int64_t per_block = ceil_div(outer, round_up(fewest_blocks, per_sm * context.sm_count()));
  // As many as leave no thread idle, and no lane either.
  const uint64_t lanes = std::clamp<int64_t>(
      std::min(kReduceThreads / (per_block * count * width), rows / count), 1, kWarpSize);
  const auto divisor = [](int64_t value) { return Divisor(static_cast<int>(value)); };
  launch(kernel, {ceil_div(outer, per_block), kReduceThreads},
         StrandParams{segments, args, gather, dtype, static_cast<int>(per_block),
                      static_cast<int>(std::bit_width(lanes)) - 1, divisor(stored_rows * width),
                      divisor(width), divisor(count)},
         context);
}

}  // namespace

bool has_short_strands(const Segments& segments, DType values) {
  constexpr int64_t kFewestStrands = 32;
  const int64_t strand = segments.rows * segments.width;
  return segments.outer >= kFewestStrands && strand > 0 && segments.count > 0 &&
         segments.row_stride == segments.width && segments.outer_stride == strand &&
         std::max(segments.rows, segments.count) <= tile_values(values) / segments.width;
}

bool has_short_strands(const Segments& segments, const Gather& gather) {
  // The walk reads wider rows in whole sectors.
  constexpr int64_t kWidestRow = 32;
  return has_short_strands(segments, gather.x.dtype) && gather.sources > 0 &&
         segments.width * size_of(gather.x.dtype) <= kWidestRow &&
         gather.sources <= tile_values(gather.x.dtype) / segments.width;
}

void reduce_strands(const Segments& segments, const Buffer& values, const Gather& gather,
                    const Reduction& reduction, const Buffer& out, const Context& context) {
  visit_reduction(values.dtype, reduction.op,
                  [&]<class T, class Operator>(Type<T>, Type<Operator>) {
                    launch_strands(reduce_strands_kernel<Operator>, segments,
                                   {.reduction = reduction, .x = values.data, .out = out}, gather,
                                   values.dtype, context);
                  });
}

void transform_strands(const Segments& segments, const TransformArgs& args,
                       const Context& context) {
  visit_floating(args.out.dtype, [&]<class T>(Type<T>) {
    visit_transform<T>(args.kind, [&]<class Transform>(Type<Transform>) {
      launch_strands(transform_strands_kernel<Transform>, segments, args, {}, args.out.dtype,
                     context);
    });
  });
}

}  // namespace torch_ext::reduce
