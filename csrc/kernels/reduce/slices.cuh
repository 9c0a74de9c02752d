// The kernel behind every split-K reduction: adds slices in a fixed order, then runs the epilogue.
// A Locator says where the slices of each vector of the result lie, and with kHasWholeVectors
// that they may always be loaded as such.
#pragma once

#include <bit>

#include "kernels/core/launch.cuh"
#include "kernels/core/linear_epilogue.cuh"
#include "kernels/core/stream.cuh"

namespace torch_ext::reduce {

inline constexpr int kSliceThreads = 256;
inline constexpr int kSlicesInFlight = 8;

// The addends of up to one vector of neighbouring columns.
template <class T>
struct Slices {
  const T* first = nullptr;
  int64_t count = 0;
  int64_t stride = 0;
  int64_t col_stride = 1;
  int cols = 0;  // 0 for an item outside the result.
  Coord position;
};

template <class Locator>
struct SliceParams {
  Locator locator;
  Output output;
  int items_per_block_log2;
};

// Adds slices lane, lane + lanes, ... in that order.
template <class Compute, int kInFlight, class T, class Load>
TX_DEVICE auto add_slices(const Slices<T>& slices, int lane, int lanes, Load load_slice) {
  Fragment<Compute, kVectorSize<T>> sum{};
  const int64_t step = lanes * slices.stride;
  const T* next = slices.first + lane * slices.stride;
  for (int64_t left = slices.count - lane; left > 0; left -= kInFlight * lanes) {
    Vector<T> loaded[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i, next += step) {
      if (i * lanes < left) loaded[i] = load_slice(next);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) sum = add(sum, convert_each<Compute>(loaded[i].unpack()));
  }
  return sum;
}

// Neighbouring columns of the result, as an epilogue's Values.
template <class Compute, int kSize>
struct ResultVector {
  Fragment<Compute, kSize> sum;
  const Output& output;
  const Coord& position;
  int cols;

  template <class Step>
  TX_DEVICE void map(Step step) {
    sum = step(sum);
  }

  template <class Step>
  TX_DEVICE void combine_bias(Step step) {
    sum = step(sum, load_as<Compute, kSize>(output.bias, position, cols));
  }

  template <class Step>
  TX_DEVICE void combine_c(Step step) {
    sum = step(sum, load_as<Compute, kSize>(output.c, position, cols));
  }

  template <class Step>
  TX_DEVICE void store(bool maps, Step step) {
    if (maps) {
      if (output.pre_activation) store_as(output.pre_activation, position, cols, sum);
      sum = step(sum);
    }
    store_as(output.out, position, cols, sum);
  }
};

template <class T, class Compute, class Locator, int kInFlight>
__global__ void __launch_bounds__(kSliceThreads, sizeof(Compute) == 8           ? 2
                                                 : kInFlight == kSlicesInFlight ? 4
                                                                                : 6)
    sum_slices_kernel(const __grid_constant__ SliceParams<Locator> params) {
  constexpr int kSize = kVectorSize<T>;
  const Output& output = params.output;
  const int items = 1 << params.items_per_block_log2;
  const int lanes = kSliceThreads >> params.items_per_block_log2;
  const int lane = threadIdx.x >> params.items_per_block_log2;
  const Slices<T> slices =
      params.locator(int64_t{blockIdx.x} * items + (threadIdx.x & (items - 1)));
  const bool writes = lane == 0 && slices.cols > 0;

  wait_for_previous_kernel();
  if (writes && output.c) prefetch_to_l2(output.c.address(slices.position));
  // Here the slices hide the latency of its scalars.
  const LinearEpilogue<Compute> epilogue(output);

  Fragment<Compute, kSize> sum;
  if (Locator::kHasWholeVectors ||
      (is_whole_vector<kSize>(slices.first, slices.col_stride, slices.cols) &&
       slices.stride % kSize == 0)) {
    sum = add_slices<Compute, kInFlight>(slices, lane, lanes, Vector<T>::at);
  } else {
    sum = add_slices<Compute, ceil_div(kInFlight, kSize)>(slices, lane, lanes, [&](const T* p) {
      return Vector<T>::of(load_elements<kSize>(p, slices.col_stride, slices.cols));
    });
  }

  __shared__ Vector<Compute, kSize> sums[kSliceThreads];
  for (int half = lanes / 2; half > 0; half /= 2) {
    if (lane >= half && lane < 2 * half) sums[threadIdx.x] = Vector<Compute, kSize>::of(sum);
    __syncthreads();
    if (lane < half) sum = add(sum, sums[threadIdx.x + half * items].unpack());
  }
  if (!writes) return;

  ResultVector<Compute, kSize> values{sum, output, slices.position, slices.cols};
  epilogue(values);
}

// Threads that share an item's slices, so that each needs one round of loads.
inline int lanes_for(int64_t slices, int max_lanes) {
  const uint64_t rounds = ceil_div(slices, kSlicesInFlight);
  return static_cast<int>(std::min<uint64_t>(std::bit_ceil(rounds), max_lanes));
}

// The order of addition depends on `lanes`, a power of two, and on nothing else.
template <class T, class Compute, int kInFlight = kSlicesInFlight, class Locator>
void sum_slices(const Locator& locator, int64_t items, int lanes, const Output& output,
                const Context& context) {
  const unsigned items_per_block = kSliceThreads / lanes;
  launch(sum_slices_kernel<T, Compute, Locator, kInFlight>,
         {ceil_div(items, items_per_block), kSliceThreads},
         SliceParams<Locator>{locator, output, std::countr_zero(items_per_block)}, context);
}

}  // namespace torch_ext::reduce
