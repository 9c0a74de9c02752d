// Runs an epilogue as one pass over a product that lies in memory, on any GPU.
#pragma once

#include "kernels/core/launch.cuh"
#include "kernels/epilogues/strip.cuh"

namespace torch_ext::epilogues {

// One warp's.
template <class T, class E>
class StoredValues {
  static constexpr Traits kTraits = E::kTraits;
  using Stored = std::conditional_t<kTraits.rounds, T, Wide<T>>;

 public:
  static constexpr bool kIsPass = true;
  using Rows = Strip<kVectorSize<T>, kTraits.lanes_in_a_pass()>;

  TX_DEVICE StoredValues(const Placement& placement, int row, int col)
      : placement_(placement),
        strip_(row, col, placement.rows, placement.cols, lane_id(),
               placement.has_aligned_tiles && col + Rows::kCols <= placement.cols) {}

  // All is loaded first, so an output may lie where the product does.
  template <class Step, class... Inputs>
  TX_DEVICE void each_part(Step step, const Inputs&... inputs) const {
    const auto products = make_fragment<Rows::kParts>([&](int i) {
      return make_fragment<kTraits.factors>(
          [&](int factor) { return TileIn<Stored>{placement_.factors[factor]}.load(strip_[i]); });
    });
    const auto loaded = strip_.load(inputs...);
#pragma unroll
    for (int i = 0; i < Rows::kParts; ++i) {
      auto x = make_fragment<kTraits.factors>([&](int j) { return opened(products[i][j]); });
      run_part(step, strip_[i], x, loaded[i]);
      if constexpr (!kTraits.rounds) TileOut<T>{placement_.result}.store(strip_[i], x[0]);
    }
  }

 private:
  const Placement& placement_;
  Rows strip_;
};

template <class T, class E>
__global__ void __launch_bounds__(kPassWarps* kWarpSize)
    pass_kernel(const __grid_constant__ Params<E> params) {
  using Rows = typename StoredValues<T, E>::Rows;
  const Placement& placement = params.placement;
  const unsigned spans = ceil_div(placement.cols - placement.first_col, Rows::kCols);
  const unsigned strip = blockIdx.x * kPassWarps + threadIdx.x / kWarpSize;
  const int row = strip / spans * Rows::kRows;
  wait_for_previous_kernel();
  if (row >= placement.rows) return;
  StoredValues<T, E> values(placement, row, placement.first_col + strip % spans * Rows::kCols);
  params.epilogue(values);
}

template <class T, class E>
void launch_pass(const Params<E>& params, const Context& context) {
  using Rows = typename StoredValues<T, E>::Rows;
  const Placement& placement = params.placement;
  const int64_t strips = ceil_div(int64_t{placement.rows}, Rows::kRows) *
                         ceil_div(placement.cols - placement.first_col, Rows::kCols);
  if (strips > INT_MAX) throw std::length_error("torch_ext: a pass needs over 2^31 - 1 warps");
  launch(pass_kernel<T, E>, {ceil_div(strips, kPassWarps), kPassWarps * kWarpSize}, params,
         context);
}

}  // namespace torch_ext::epilogues
