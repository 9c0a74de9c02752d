// The streaming kernel: plain multiply-adds on values that come straight from memory, at any
// strides. A thread owns a few sums, whose k it may share with its neighbours.
#include "kernels/core/divisor.h"
#include "kernels/core/linear_epilogue.cuh"
#include "kernels/gemm/light/plain_result.cuh"
#include "kernels/gemm/light/run.h"
#include "kernels/reduce/slices.cuh"

namespace torch_ext::gemm::light {
namespace {

struct StreamParams {
  MatrixView a, b;
  Output output;
  int m, n, k, slice_length;
  int lanes_log2;
  bool only_stores;
  // A thread's columns are a tile's count apart, so that neighbours touch neighbouring values.
  bool interleaves;
  // Of all slices.
  int tiles;
  Divisor col_tiles, row_tiles, inner, outer;
};

// A thread's rows of one operand. Those past the edge repeat the last, and feed no stored sum.
template <class T, int kRows>
class Reader {
 public:
  TX_DEVICE Reader(const MatrixView& view, const Coord& at, int rows, int row_step, int lanes_log2)
      : step_(view.stride.col << lanes_log2) {
    const T* first = static_cast<const T*>(view.data) + at.dot(view.stride);
    next_ = make_fragment<kRows>(
        [&](int i) { return first + min(i, rows - 1) * row_step * view.stride.row; });
  }

  // Moves on by one of the thread's values of k.
  TX_DEVICE Fragment<T, kRows> read(bool is_inside) {
    return make_fragment<kRows>([&](int i) {
      const T value = is_inside ? *next_[i] : T{};
      next_[i] = advance(next_[i], step_);
      return value;
    });
  }

 private:
  Fragment<const T*, kRows> next_;
  int64_t step_;
};

template <class Compute, int kRows, int kCols>
using Sums = Fragment<Fragment<Compute, kCols>, kRows>;

template <int kDepth, class T, int kRows, int kCols>
TX_DEVICE void add_round(Sums<Wide<T>, kRows, kCols>& sums, Reader<T, kRows>& a,
                         Reader<T, kCols>& b, int steps) {
  const auto of_a = make_fragment<kDepth>([&](int i) { return a.read(i < steps); });
  const auto of_b = make_fragment<kDepth>([&](int i) { return b.read(i < steps); });
#pragma unroll
  for (int i = 0; i < kDepth; ++i) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      sums[row] =
          multiply_add(convert<Wide<T>>(of_a[i][row]), convert_each<Wide<T>>(of_b[i]), sums[row]);
    }
  }
}

// Called by all threads. The first of each `lanes` gets their total.
template <class Compute, int kRows, int kCols>
TX_DEVICE void add_lanes(Sums<Compute, kRows, kCols>& sums, int lanes) {
#pragma unroll 1
  for (int distance = 1; distance < min(lanes, kWarpSize); distance *= 2) {
#pragma unroll
    for (int i = 0; i < kRows * kCols; ++i) {
      Compute& sum = sums[i / kCols][i % kCols];
      sum += __shfl_xor_sync(kAllLanes, sum, distance);
    }
  }
  if (lanes <= kWarpSize) return;
  __shared__ Sums<Compute, kRows, kCols> of_warp[kMaxWarps];
  const int warp = threadIdx.x / kWarpSize;
  if (lane_id() == 0) of_warp[warp] = sums;
  __syncthreads();
  if ((threadIdx.x & (lanes - 1)) != 0) return;
#pragma unroll 1
  for (int other = warp + 1; other < warp + lanes / kWarpSize; ++other) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) sums[row] = add(sums[row], of_warp[other][row]);
  }
}

template <class T, int kRows, int kCols>
__global__ void __launch_bounds__(kMaxThreads, stream_blocks_per_sm(kRows, sizeof(T)))
    stream_kernel(const __grid_constant__ StreamParams params) {
  using Compute = Wide<T>;
  constexpr int kDepth = stream_depth(kRows, kCols, sizeof(T));
  constexpr int kLastDepth = 4;
  const int lanes = 1 << params.lanes_log2;
  const int lane = threadIdx.x & (lanes - 1);
  const int tile =
      blockIdx.x * (kMaxThreads >> params.lanes_log2) + (threadIdx.x >> params.lanes_log2);
  const int line = tile / params.col_tiles;
  const int matrix = line / params.row_tiles;
  const int outer = matrix / params.inner;
  const bool interleaves = kCols > 1 && params.interleaves;
  const int col_step = interleaves ? params.col_tiles.value() : 1;
  Coord at{outer, matrix % params.inner, line % params.row_tiles * kRows,
           tile % params.col_tiles * (interleaves ? 1 : kCols)};
  const bool is_inside = tile < params.tiles;
  const int first_k = is_inside ? outer / params.outer * params.slice_length : params.k;
  const int rows = min(params.m - static_cast<int>(at.row), kRows);
  const int cols_left = params.n - static_cast<int>(at.col);
  const int cols = min(interleaves ? (cols_left - 1) / params.col_tiles + 1 : cols_left, kCols);
  Reader<T, kRows> a(params.a, {outer % params.outer, at.inner, at.row, first_k + lane}, rows, 1,
                     params.lanes_log2);
  Reader<T, kCols> b(params.b, {outer % params.outer, at.inner, at.col, first_k + lane}, cols,
                     col_step, params.lanes_log2);
  int steps =
      (min(params.k - first_k, params.slice_length) - lane + lanes - 1) >> params.lanes_log2;

  wait_for_previous_kernel();
  const LinearEpilogue<Compute> epilogue(params.output);
  Sums<Compute, kRows, kCols> sums{};
  if (const int length = min(params.k, params.slice_length); length <= lanes) {
    add_round<1>(sums, a, b, steps);
  } else if (length <= kFewSteps * lanes) {
    add_round<kFewSteps>(sums, a, b, steps);
  } else {
    if constexpr (kDepth > kLastDepth) {
#pragma unroll 1
      for (; steps >= kDepth; steps -= kDepth) add_round<kDepth>(sums, a, b, kDepth);
    }
#pragma unroll 1
    for (; steps > 0; steps -= kLastDepth) add_round<kLastDepth>(sums, a, b, steps);
  }
  add_lanes(sums, lanes);
  if (!is_inside || lane != 0) return;

  if (params.only_stores) {
    return with_result_at<T>(params.output.out, at, [&]<class Out>(Out* first) {
#pragma unroll
      for (int row = 0; row < kRows; ++row, first += params.output.out.stride.row) {
        if (row < rows) store(first, col_step, cols, convert_each<Out>(sums[row]));
      }
    });
  }
  // The rows take turns in the first one's registers, so that the epilogue's code is there once.
#pragma unroll 1
  for (int row = 0; row < rows; ++row, ++at.row) {
    reduce::ResultVector<Compute, kCols> values{sums[0], params.output, at, cols};
    epilogue(values);
#pragma unroll
    for (int i = 1; i < kRows; ++i) sums[i - 1] = sums[i];
  }
}

template <class T, size_t kIndex = 0>
auto kernel_for(const Plan& plan) {
  constexpr auto kTile = kThreadTiles[kIndex];
  if constexpr (kIndex + 1 < kThreadTiles.size()) {
    if (std::array{plan.rows, plan.cols} != kTile) return kernel_for<T, kIndex + 1>(plan);
  }
  return stream_kernel<T, kTile[0], kTile[1]>;
}

}  // namespace

void launch_stream(const Problem& problem, const Plan& plan, const Context& context) {
  const Coord& size = problem.size;
  const DType dtype = problem.a.view.dtype;
  const Coord tiles{size.outer, size.inner, ceil_div(size.row, plan.rows),
                    ceil_div(size.col, plan.cols)};
  const auto divisor = [](int64_t value) { return Divisor(static_cast<int>(value)); };
  const StreamParams params{problem.a.view,
                            problem.b.view,
                            problem.output,
                            static_cast<int>(size.row),
                            static_cast<int>(size.col),
                            static_cast<int>(problem.k()),
                            static_cast<int>(plan.slice_length(problem.k(), size_of(dtype))),
                            std::countr_zero(0U + plan.k_lanes),
                            only_stores(problem.output),
                            only_stores(problem.output) && plan.may_interleave() &&
                                !problem.output.out.has_aligned_rows(size.col),
                            static_cast<int>(tiles.volume() * plan.slices),
                            divisor(tiles.col),
                            divisor(tiles.row),
                            divisor(tiles.inner),
                            divisor(tiles.outer)};
  visit_floating(dtype, [&]<class T>(Type<T>) {
    launch(kernel_for<T>(plan), {ceil_div(params.tiles, kMaxThreads / plan.k_lanes), kMaxThreads},
           params, context);
  });
}

}  // namespace torch_ext::gemm::light
