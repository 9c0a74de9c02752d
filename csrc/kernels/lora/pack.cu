// Casts, scales and pads the factors of adapters. PyTorch would take a launch for each step.
#include "kernels/core/launch.cuh"
#include "kernels/core/stream.cuh"
#include "kernels/lora/lora.h"

namespace torch_ext::lora {
namespace {

constexpr int kThreads = 256;
constexpr int kMostFactors = 2 * kMostAdapters;

struct PackParams {
  Packing factors[kMostFactors];
  int64_t block_ends[kMostFactors];
};

template <class Compute>
__global__ void __launch_bounds__(kThreads)
    pack_factors_kernel(const __grid_constant__ PackParams params) {
  int index = 0;
  while (blockIdx.x >= params.block_ends[index]) ++index;
  const Packing& p = params.factors[index];
  int64_t row =
      (blockIdx.x - (index > 0 ? params.block_ends[index - 1] : 0)) * kThreads + threadIdx.x;
  const int64_t col = pop_digit(row, ceil_div(p.to_size.col, kRankStep)) * kRankStep;
  const auto count_of = [](int64_t left) {
    return static_cast<int>(min(left, int64_t{kRankStep}));
  };
  wait_for_previous_kernel();
  if (row >= p.to_size.row) return;
  Fragment<Compute, kRankStep> x{};
  const int64_t own = col - p.first_col;
  if (row < p.from_size.row && own >= 0 && own < p.from_size.col) {
    const int count = count_of(p.from_size.col - own);
    x = load_as<Compute, kRankStep>(p.from, {.row = row, .col = own}, count);
    x = make_fragment<kRankStep>(
        [&](int i) { return i < count ? x[i] * static_cast<Compute>(p.scale) : Compute{0}; });
  }
  store_as(p.to, {.row = row, .col = col}, count_of(p.to_size.col - col), x);
}

}  // namespace

void pack(std::span<const Packing> factors, const Context& context) {
  PackParams params{};
  int64_t blocks = 0;
  for (size_t i = 0; i < factors.size(); ++i) {
    const Coord& size = (params.factors[i] = factors[i]).to_size;
    params.block_ends[i] = blocks += ceil_div(size.row * ceil_div(size.col, kRankStep), kThreads);
  }
  if (blocks == 0) return;
  const bool is_double = factors[0].to.dtype == DType::Double;
  launch(is_double ? pack_factors_kernel<double> : pack_factors_kernel<float>, {blocks, kThreads},
         params, context);
}

}  // namespace torch_ext::lora
