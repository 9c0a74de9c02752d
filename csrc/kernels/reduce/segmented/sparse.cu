// Sorted ids among more segments than rows. One kernel gives every segment the empty value. In the
// next, a block reduces the runs of equal ids that begin in its chunk of rows.
#include "kernels/reduce/segmented/ids.cuh"
#include "kernels/reduce/segmented/stored.cuh"

namespace torch_ext::reduce {
namespace {

// A thread may have to fold all of them.
constexpr int kMaxChunkRows = 64;
// Few, so that a long run gets many lanes and blocks.
constexpr int kMaxColLanes = 8;
// A long run is folded in parts of so many rows for each thread, which bounds its rounding error.
constexpr int kPartRows = 128;
constexpr int kFilledAtOnce = 4;
constexpr int kFilledPerBlock = 2 * kFilledAtOnce * kReduceThreads;

struct FillParams {
  Buffer out;
  int64_t size;
  Reduction reduction;
};

struct SparseParams {
  SparseSegments segments;
  Buffer values, out;
  Reduction reduction;
  int col_lanes_log2, chunk_rows;
  int chunks, col_tiles;
};

template <class Operator>
class RunReducer {
  using Value = typename Operator::Value;
  using Local = typename Operator::Local;

 public:
  TX_DEVICE RunReducer(const SparseParams& params, int block)
      : params_(params),
        ids_(params.segments.ids),
        rows_(params.segments.rows),
        outer_(block / params.col_tiles / params.chunks),
        first_(block / params.col_tiles % params.chunks * params.chunk_rows),
        col_((block % params.col_tiles << params.col_lanes_log2) +
             (threadIdx.x & ((1 << params.col_lanes_log2) - 1))),
        lane_(threadIdx.x >> params.col_lanes_log2) {}

  // A thread folds the run that begins at its row. The last run may go on far beyond the chunk, and
  // is then the whole block's.
  TX_DEVICE void run() const {
    const int last = min(first_ + params_.chunk_rows, rows_) - 1;
    const int row = min(first_ + lane_, last);
    const int64_t id = ids_[row];
    const int64_t before = id_at(row - 1);
    const int64_t last_id = ids_[last];
    const bool has_long_run =
        id_at(last + kLoadsInFlight) == last_id && id_at(first_ - 1) < last_id;
    TX_CHECK_IDS(before <= id && is_within(id, params_.segments.count) &&
                 is_within(last_id, params_.segments.count));
    if (first_ + lane_ <= last && before < id && !(has_long_run && id == last_id)) {
      int length = 0;
      const Local state = fold(id, row, row, 1, length);
      store(id, state, length);
    }
    if (has_long_run) fold_together(last_id);
  }

 private:
  TX_DEVICE int64_t id_at(int row) const { return is_within(row, rows_) ? ids_[row] : -1; }
  TX_DEVICE int64_t width() const { return params_.segments.width; }

  // Of rows row, row + step, ... while they have this id.
  TX_DEVICE Local fold(int64_t id, int begin, int row, int step, int& length) const {
    const Operator op(params_.reduction);
    const int64_t corner = int64_t{outer_} * rows_ * width() + min(int64_t{col_}, width() - 1);
    Local earlier = Operator::identity();
    Local state = earlier;
    for (bool goes_on = true; goes_on; row += kLoadsInFlight * step) {
      Fragment<Value, kLoadsInFlight> values;
      visit_stored<Value>(params_.values.dtype, [&]<class T>(Type<T>) {
        const T* first = static_cast<const T*>(params_.values.data) + corner;
        values = convert_each<Value>(make_fragment<kLoadsInFlight>(
            [&](int i) { return first[min(row + i * step, rows_ - 1) * width()]; }));
      });
      const auto ids = make_fragment<kLoadsInFlight>([&](int i) { return id_at(row + i * step); });
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        goes_on = ids[i] == id;
        if (goes_on) state = op.fold(state, values[i], row + i * step - begin);
        length += goes_on ? 1 : 0;
      }
      if (goes_on && length % kPartRows == 0) {
        earlier = Operator::combine(earlier, state);
        state = Operator::identity();
      }
    }
    return Operator::combine(earlier, state);
  }

  TX_DEVICE void fold_together(int64_t id) const {
    __shared__ Local states[kReduceThreads];
    const int begin = rows_before(ids_, rows_, id);
    const int end = rows_before(ids_, rows_, id + 1);
    const int lanes = kReduceThreads >> params_.col_lanes_log2;
    int own_length = 0;
    Local state = fold(id, begin, begin + lane_, lanes, own_length);
    for (int half = lanes / 2; half > 0; half /= 2) {
      if (lane_ >= half && lane_ < 2 * half) states[threadIdx.x] = state;
      __syncthreads();
      if (lane_ < half) {
        state = Operator::combine(state, states[threadIdx.x + (half << params_.col_lanes_log2)]);
      }
    }
    if (lane_ == 0) store(id, state, end - begin);
  }

  TX_DEVICE void store(int64_t id, Local state, int length) const {
    if (col_ >= width()) return;
    store_results(params_.out, (outer_ * params_.segments.count + id) * width() + col_,
                  make_fragment<1>([&](int) {
                    return result_of<Operator>(params_.reduction, Operator::widen(state, 0),
                                               length);
                  }));
  }

  const SparseParams& params_;
  const Indices& ids_;
  int rows_, outer_, first_, col_, lane_;
};

template <class Result>
__global__ void __launch_bounds__(kReduceThreads) fill_empty_kernel(const FillParams params) {
  const Result empty = params.reduction.empty.as<Result>();
  const int64_t first = int64_t{blockIdx.x} * kFilledPerBlock;
  wait_for_previous_kernel();
  if (first + kFilledPerBlock <= params.size) {
#pragma unroll
    for (int i = 0; i < kFilledPerBlock; i += kReduceThreads * kFilledAtOnce) {
      store_results(params.out, first + i + threadIdx.x * kFilledAtOnce,
                    make_fragment<kFilledAtOnce>([&](int) { return empty; }));
    }
    return;
  }
  for (int64_t i = first + threadIdx.x; i < params.size; i += kReduceThreads) {
    store_results(params.out, i, Fragment<Result, 1>{empty});
  }
}

template <class Operator>
__global__ void __launch_bounds__(kReduceThreads, 4)
    reduce_sparse_kernel(const __grid_constant__ SparseParams params) {
  const RunReducer<Operator> reducer(params, blockIdx.x);
  wait_for_previous_kernel();
  reducer.run();
}

}  // namespace

void reduce_sparse(const SparseSegments& segments, const Buffer& values, const Reduction& reduction,
                   const Buffer& out, const Context& context) {
  const int col_lanes = std::bit_ceil(std::min<uint64_t>(segments.width, kMaxColLanes));
  const int chunk_rows = std::min(kReduceThreads / col_lanes, kMaxChunkRows);
  const SparseParams params{segments,
                            values,
                            out,
                            reduction,
                            std::countr_zero(0U + col_lanes),
                            chunk_rows,
                            static_cast<int>(ceil_div(segments.rows, chunk_rows)),
                            static_cast<int>(ceil_div(segments.width, col_lanes))};
  const int64_t size = segments.outer * segments.count * segments.width;
  const int64_t blocks = segments.outer * params.chunks * params.col_tiles;
  visit_reduction(
      values.dtype, reduction.op, [&]<class T, class Operator>(Type<T>, Type<Operator>) {
        using Result = decltype(result_of<Operator>({}, {}, 0));
        launch(fill_empty_kernel<Result>, {ceil_div(size, kFilledPerBlock), kReduceThreads},
               {out, size, reduction}, context);
        if (blocks == 0) return;
        launch(reduce_sparse_kernel<Operator>, {blocks, kReduceThreads}, params, context);
      });
}

}  // namespace torch_ext::reduce
