// The kernel behind every split-K reduction: adds slices in a fixed order, then runs the epilogue.
// A Locator says where the slices of each vector of the result lie. With kHasWholeVectors
// they may always be loaded as such, and kIsFlat leaves registers to load c and more elements at
// once.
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

// Adds slices lane, lane + lanes, ... in that order. It calls `meanwhile` when the first are on
// their way.
template <class Compute, int kInFlight, class T, class Load, class Meanwhile>
TX_DEVICE auto add_slices(const Slices<T>& slices, int lane, int lanes, Load load_slice,
                          Meanwhile meanwhile) {
  Fragment<Compute, kVectorSize<T>> sum{};
  const int64_t step = lanes * slices.stride;
  const T* next = slices.first + lane * slices.stride;
  int64_t left = slices.count - lane;
  bool is_first = true;
#pragma unroll 1
  do {
    Vector<T> loaded[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i, next += step) {
      if (i * lanes < left) loaded[i] = load_slice(next);
    }
    if (is_first) meanwhile();
    is_first = false;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) sum = add(sum, convert_each<Compute>(loaded[i].unpack()));
    left -= kInFlight * lanes;
  } while (left > 0);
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

// The same with c already loaded.
template <class Compute, int kSize>
struct ResultBesideC : ResultVector<Compute, kSize> {
  Fragment<Compute, kSize> c;

  template <class Step>
  TX_DEVICE void combine_c(Step step) {
    this->sum = step(this->sum, c);
  }
};

// As many as the registers allow.
template <class Compute, class Locator>
constexpr int slice_blocks_per_sm(int in_flight) {
  if (sizeof(Compute) == 8) return 2;
  return in_flight == kSlicesInFlight ? 4 : Locator::kIsFlat ? 5 : 6;
}

template <class T, class Compute, class Locator, int kInFlight>
__global__ void __launch_bounds__(kSliceThreads, slice_blocks_per_sm<Compute, Locator>(kInFlight))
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
  if (!Locator::kIsFlat && writes && output.c) prefetch_to_l2(output.c.address(slices.position));
  // Here the slices hide the latency of its scalars.
  const LinearEpilogue<Compute> epilogue(output);

  Fragment<Compute, kSize> sum;
  Fragment<Compute, kSize> c{};
  const auto load_c = [&] {
    if (Locator::kIsFlat && writes && output.c) {
      c = load_as<Compute, kSize>(output.c, slices.position, slices.cols);
    }
  };
  if (Locator::kHasWholeVectors ||
      (is_whole_vector<kSize>(slices.first, slices.col_stride, slices.cols) &&
       slices.stride % kSize == 0)) {
    sum = add_slices<Compute, kInFlight>(slices, lane, lanes, Vector<T>::at, load_c);
  } else {
    constexpr int kByElement = Locator::kIsFlat ? kInFlight : ceil_div(kInFlight, kSize);
    const auto load_slice = [&](const T* first) {
      return Vector<T>::of(load_elements<kSize>(first, slices.col_stride, slices.cols));
    };
    sum = add_slices<Compute, kByElement>(slices, lane, lanes, load_slice, load_c);
  }

  // Within each warp, and then over the warps, or over the lanes where one fills several.
#pragma unroll 1
  for (int distance = items; distance < kWarpSize; distance *= 2) {
    sum = add(sum, make_fragment<kSize>(
                       [&](int i) { return __shfl_xor_sync(kAllLanes, sum[i], distance); }));
  }
  __shared__ Vector<Compute, kSize> sums[kSliceThreads];
  if (lanes > 1) {
    sums[threadIdx.x] = Vector<Compute, kSize>::of(sum);
    __syncthreads();
  }
  if (!writes) return;
  const int apart = max(items, kWarpSize);
#pragma unroll
  for (int i = 1; i < kSliceThreads / kWarpSize; ++i) {
    if (i * apart < kSliceThreads) sum = add(sum, sums[threadIdx.x + i * apart].unpack());
  }

  ResultVector<Compute, kSize> values{sum, output, slices.position, slices.cols};
  if constexpr (Locator::kIsFlat) {
    ResultBesideC<Compute, kSize> with_c{values, c};
    epilogue(with_c);
  } else {
    epilogue(values);
  }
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
