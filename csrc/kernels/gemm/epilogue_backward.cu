// One pass over a result's gradient. A block takes a strip of columns over a run of rows.
#include <bit>

#include "kernels/core/activation.cuh"
#include "kernels/core/launch.cuh"
#include "kernels/core/linear_scaling.cuh"
#include "kernels/gemm/epilogue_backward.h"
#include "kernels/reduce/splitk.h"

namespace torch_ext::gemm {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocksPerSm = 3;
constexpr int kMaxVectorsPerStrip = 16;
constexpr int kRowsInFlight = 4;

// In `job`, bias_grad has a row for each run and beta_grad a column for each block.
struct Params {
  EpilogueBackward job;
  int64_t rows_per_run;
  unsigned strips;
  int vectors_per_strip_log2;
};

// Adds up the threads whose indices agree modulo `width`; the first `width` threads get the sums.
template <class Compute, int kSize>
TX_DEVICE Fragment<Compute, kSize> sum_over_block(Fragment<Compute, kSize> sum, int width) {
  __shared__ Vector<Compute, kSize> sums[kThreads];
  for (int half = kThreads / 2; half >= width; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) {
      sums[threadIdx.x] = Vector<Compute, kSize>::of(sum);
    }
    __syncthreads();
    if (threadIdx.x < half) sum = add(sum, sums[threadIdx.x + half].unpack());
  }
  return sum;
}

// Rows `step` apart, of which `count` exist. They are all in flight together.
template <class T>
class RowQueue {
 public:
  TX_DEVICE void fill(const MatrixView& matrix, const Coord& first, int step, int count, int cols) {
    const T* next = static_cast<const T*>(matrix.data) + first.dot(matrix.stride);
    const int64_t stride = step * matrix.stride.row;
    if (is_whole_vector<kSize>(next, matrix.stride.col, cols) && stride % kSize == 0) {
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i, next += stride) {
        if (i < count) rows_[i] = Vector<T>::at(next);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kRowsInFlight; ++i, next += stride) {
        rows_[i] =
            Vector<T>::of(load_elements<kSize>(next, matrix.stride.col, i < count ? cols : 0));
      }
    }
  }

  // Moving the rest up spares unrolling the long code that uses a row.
  TX_DEVICE Fragment<T, kVectorSize<T>> pop() {
    const Vector<T> first = rows_[0];
#pragma unroll
    for (int i = 1; i < kRowsInFlight; ++i) rows_[i - 1] = rows_[i];
    return first.unpack();
  }

 private:
  static constexpr int kSize = kVectorSize<T>;
  Vector<T> rows_[kRowsInFlight] = {};
};

template <class T, class Compute>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    epilogue_backward_kernel(const __grid_constant__ Params params) {
  constexpr int kSize = kVectorSize<T>;
  const EpilogueBackward& job = params.job;
  const int width = 1 << params.vectors_per_strip_log2;
  const int step = kThreads >> params.vectors_per_strip_log2;
  const int64_t run = blockIdx.x / params.strips;
  Coord at{
      .row = run * params.rows_per_run + (threadIdx.x >> params.vectors_per_strip_log2),
      .col = (int64_t{blockIdx.x % params.strips} * width + (threadIdx.x & (width - 1))) * kSize};
  const int cols = max(min(job.cols - at.col, int64_t{kSize}), int64_t{0});
  const int64_t end = cols > 0 ? min((run + 1) * params.rows_per_run, job.rows) : 0;

  wait_for_previous_kernel();
  const LinearScaling<Compute> scaling(job.c_grad);
  Fragment<Compute, kSize> column_sums{};
  Fragment<Compute, 1> dot{};
  while (at.row < end) {
    const int count = min((end - at.row + step - 1) >> (8 - params.vectors_per_strip_log2),
                          int64_t{kRowsInFlight});
    static_assert(kThreads == 1 << 8);
    RowQueue<T> grads, pre_activations;
    grads.fill(job.grad, at, step, count, cols);
    if (job.pre_activation) pre_activations.fill(job.pre_activation, at, step, count, cols);
    if (job.c) {
      for (int i = 0; i < count; ++i)
        prefetch_to_l2(job.c.address({0, 0, at.row + i * step, at.col}));
    }
#pragma unroll 1
    for (int i = 0; i < count; ++i, at.row += step) {
      auto grad = convert_each<Compute>(grads.pop());
      if (job.pre_activation) {
        grad =
            activate_backward(job.activation, grad, convert_each<Compute>(pre_activations.pop()));
      }
      column_sums = add(column_sums, grad);
      if (job.product_grad) store_as(job.product_grad, at, cols, grad);
      if (job.c_grad.out) store_as(job.c_grad.out, at, cols, scaling.scale(grad));
      if (job.c) {
        const auto terms = load_as<Compute, kSize>(job.c, at, cols);
        Compute sum = 0;
#pragma unroll
        for (int j = 0; j < kSize; ++j) sum = fma(grad[j], terms[j], sum);
        dot[0] += sum;
      }
    }
  }

  if (job.bias_grad) {
    column_sums = sum_over_block(column_sums, width);
    if (threadIdx.x < width)
      store_as(job.bias_grad, {.row = run, .col = at.col}, cols, column_sums);
  }
  if (job.beta_grad) {
    dot = sum_over_block(dot, 1);
    if (threadIdx.x == 0) store_as(job.beta_grad, {.col = blockIdx.x}, 1, dot);
  }
}

template <class T>
void run(const EpilogueBackward& job, Context& context) {
  using Compute = Wide<T>;
  constexpr DType kPartialType = std::is_same_v<T, double> ? DType::Double : DType::Float;
  const int64_t vectors = ceil_div(job.cols, kVectorSize<T>);
  const unsigned width = std::min<uint64_t>(std::bit_ceil<uint64_t>(vectors), kMaxVectorsPerStrip);
  const int64_t strips = ceil_div(vectors, width);
  // One wave of blocks. A short matrix stays in one run, whose sums need no second launch.
  const int64_t step = kThreads / width;
  const int64_t most_runs = std::max<int64_t>(context.sm_count() * kBlocksPerSm / strips, 1);
  const int64_t rows_per_run =
      std::max(round_up(ceil_div(job.rows, most_runs), step), 2 * kRowsInFlight * step);
  const int64_t runs = ceil_div(job.rows, rows_per_run);

  Params params{job, rows_per_run, static_cast<unsigned>(strips), std::countr_zero(width)};
  const auto share = [&](MatrixView& sums, const Coord& size) {
    sums = allocate_matrix(size, kPartialType, kVectorBytes, context);
  };
  const bool shares_bias = job.bias_grad && runs > 1;
  const bool shares_beta = job.beta_grad && runs * strips > 1;
  if (shares_bias) share(params.job.bias_grad, {1, 1, runs, job.cols});
  if (shares_beta) share(params.job.beta_grad, {1, 1, 1, runs * strips});
  launch(epilogue_backward_kernel<T, Compute>, {runs * strips, kThreads}, params, context);
  if (shares_bias) {
    const MatrixView& sums = params.job.bias_grad;
    reduce::splitk_reduce({1, 1, 1, job.cols}, {sums, runs, sums.stride.row},
                          {.out = job.bias_grad}, context);
  }
  if (shares_beta) {
    reduce::splitk_reduce({1, 1, 1, 1}, {params.job.beta_grad, runs * strips, 1},
                          {.out = job.beta_grad}, context);
  }
}

}  // namespace

void epilogue_backward(const EpilogueBackward& job, Context& context) {
  visit_floating(job.grad.dtype, [&]<class T>(Type<T>) { run<T>(job, context); });
}

}  // namespace torch_ext::gemm
