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
  const Coord at{.row = row, .col = col};
  const auto count = static_cast<int>(min(p.cols - col, int64_t{kScaledValues}));
  wait_for_previous_kernel();
  if (row >= p.rows) return;
  const float factor = *reinterpret_cast<const float*>(p.factors.address({.col = row}));
  const auto x = load_as<float, kScaledValues>(p.from, at, count);
  store_as(p.to, at, count, make_fragment<kScaledValues>([&](int i) { return x[i] * factor; }));
}

}  // namespace

void scale_rows(const ScaledRows& rows, const Context& context) {
  const int64_t threads = rows.rows * ceil_div(rows.cols, kScaledValues);
  launch(scale_rows_kernel, {ceil_div(threads, kScaleThreads), kScaleThreads}, rows, context);
}

}  // namespace torch_ext::blocks
