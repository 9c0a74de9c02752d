// PyTorch's product with a broadcast factor loads no vectors, and takes three times as long.
#include "kernels/blocks/loss.h"
#include "kernels/core/launch.cuh"
#include "kernels/core/stream.cuh"

namespace torch_ext::blocks {
namespace {

constexpr int kScaleThreads = 256;
constexpr int kScaledValues = 8;

__global__ void __launch_bounds__(kScaleThreads)
    scale_rows_kernel(const __grid_constant__ ScaledRows p) {
  int64_t row = int64_t{blockIdx.x} * kScaleThreads + threadIdx.x;
  const int64_t col = pop_digit(row, ceil_div(p.cols, kScaledValues)) * kScaledValues;
  const auto count = static_cast<int>(min(p.cols - col, int64_t{kScaledValues}));
  wait_for_previous_kernel();
  if (row >= p.rows) return;
  const int64_t source = p.index != nullptr ? p.index[row] : row;
  Fragment<float, kScaledValues> x{};
  if (source != kNoRow) {
    const void* own = p.factors.address({.col = p.are_of_source ? source : row});
    const float factor = p.factors ? *static_cast<const float*>(own) : 1;
    x = load_as<float, kScaledValues>(p.from, {.row = source, .col = col}, count);
    x = make_fragment<kScaledValues>([&](int i) { return x[i] * factor; });
  }
  store_as(p.to, {.row = row, .col = col}, count, x);
}

}  // namespace

void scale_rows(const ScaledRows& rows, const Context& context) {
  const int64_t threads = rows.rows * ceil_div(rows.cols, kScaledValues);
  launch(scale_rows_kernel, {ceil_div(threads, kScaleThreads), kScaleThreads}, rows, context);
}

}  // namespace torch_ext::blocks
