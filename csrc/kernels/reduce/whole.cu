// Device-wide reduction. Blocks take even shares, and their totals are combined in a fixed order:
// by the first block of a cluster if the input is small, else by a second launch.
#include "kernels/core/divisor.h"
#include "kernels/reduce/warp.cuh"
#include "kernels/reduce/whole.h"

namespace torch_ext::reduce {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / kWarpSize;

// Where the values lie, if they are not one contiguous row.
struct Strides {
  bool is_strided;
  // Every vector is aligned, and lies in one row.
  bool by_vector;
  Coord stride;
  Divisor cols, rows, inner;
};

// Of a vector's worth of values, the first `valid`.
template <template <class> class Share, class T>
TX_DEVICE auto read_each(const Share<T>& share, int first, int valid) {
  return make_fragment<kVectorSize<T>>(
      [&](int i) { return i < valid ? *share.address(first + i) : T{}; });
}

// A block's share of contiguous values.
template <class T>
struct DenseShare {
  const T* first;

  TX_DEVICE DenseShare(const T* values, int64_t begin, const Strides&) : first(values + begin) {}

  TX_DEVICE bool by_vector() const { return is_aligned(first, kVectorBytes); }
  TX_DEVICE const T* address(int i) const { return first + i; }
  TX_DEVICE auto read_run(int i) const { return read_each(*this, i, kVectorSize<T>); }
};

template <class T>
struct StridedShare {
  const T* values;
  int first;
  const Strides& strides;

  TX_DEVICE StridedShare(const T* all, int64_t begin, const Strides& layout)
      : values(all), first(static_cast<int>(begin)), strides(layout) {}

  TX_DEVICE bool by_vector() const { return strides.by_vector; }
  TX_DEVICE const T* address(int i) const {
    const int line = (first + i) / strides.cols;
    const int matrix = line / strides.rows;
    return values + Coord{matrix / strides.inner, matrix % strides.inner, line % strides.rows,
                          (first + i) % strides.cols}
                        .dot(strides.stride);
  }

  // Finding an address is slow, and a run that touches two rows at most needs only its ends'.
  TX_DEVICE auto read_run(int i) const {
    constexpr int kSize = kVectorSize<T>;
    if (strides.cols.value() < kSize - 1) return read_each(*this, i, kSize);
    const int in_first_row = strides.cols.value() - (first + i) % strides.cols;
    const T* early = address(i);
    const T* late = address(i + kSize - 1) - (kSize - 1) * strides.stride.col;
    return make_fragment<kSize>(
        [&](int j) { return (j < in_first_row ? early : late)[j * strides.stride.col]; });
  }
};

struct WholeParams {
  const void* values;
  int64_t count;
  int share;
  int blocks;
  // Null when the blocks form one cluster.
  void* totals;
  Reduction reduction;
  Buffer out;
  Strides strides;
};

// Combines the first kLanes lanes of a warp.
template <class Operator, int kLanes, class State>
TX_DEVICE State combine_warp(State state) {
#pragma unroll
  for (int mask = 1; mask < kLanes; mask *= 2)
    state = Operator::combine(state, shuffle_xor(state, mask));
  return state;
}

template <class Operator, class State>
TX_DEVICE State combine_block(State state) {
  __shared__ State of_warp[kWarps];
  state = combine_warp<Operator, kWarpSize>(state);
  if (lane_id() == 0) of_warp[threadIdx.x / kWarpSize] = state;
  __syncthreads();
  return threadIdx.x < kWarpSize ? combine_warp<Operator, kWarps>(of_warp[lane_id() % kWarps])
                                 : state;
}

// All blocks have arrived at the cluster's barrier once. As above, thread 0 gets the result.
template <class Operator, class Total>
TX_DEVICE Total combine_cluster(Total total, int blocks) {
#if __CUDA_ARCH__ >= 900
  constexpr int kMostBlocks = kHopperPolicy.cluster_size;
  __shared__ Total of_block[kMostBlocks];
  __cluster_barrier_wait();  // Block 0 has started, so its shared memory exists.
  if (threadIdx.x == 0)
    static_cast<Total*>(__cluster_map_shared_rank(of_block, 0))[blockIdx.x] = total;
  __cluster_barrier_arrive();
  __cluster_barrier_wait();
  if (blockIdx.x == 0 && threadIdx.x < kWarpSize) {
    total = combine_warp<Operator, kMostBlocks>(lane_id() < blocks ? of_block[lane_id()]
                                                                   : total_identity<Operator>());
  }
#endif
  return total;
}

template <class Operator>
TX_DEVICE void store_total(const WholeParams& params, typename Operator::Total total) {
  if (threadIdx.x != 0 || blockIdx.x != 0) return;
  store_results(params.out, 0, make_fragment<1>([&](int) {
                  return result_of<Operator>(params.reduction, total, params.count);
                }));
}

// A thread folds the same elements whatever the alignment, so the bits do not depend on it.
template <class Operator, template <class> class Share, class T>
TX_DEVICE auto fold_share(const Operator& op, const Share<T>& share, int count) {
  constexpr int kSize = kVectorSize<T>;
  constexpr int kStep = kThreads * kSize;
  auto state = Operator::identity();
  const auto fold_vector = [&](auto into, const Fragment<T, kSize>& vector, int first, int valid) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (i < valid) into = op.fold(into, convert<typename Operator::Value>(vector[i]), first + i);
    }
    return into;
  };
  const bool aligned = share.by_vector();
  int first = threadIdx.x * kSize;
  while (first + kSize <= count) {
    const int vectors = min((count - kSize - first) / kStep + 1, kLoadsInFlight);
    // A sum for each round keeps the rounding error of a long share small.
    auto round = Operator::identity();
    if (aligned) {
      Vector<T> loaded[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        loaded[i] = i < vectors ? Vector<T>::at(share.address(first + i * kStep)) : Vector<T>{};
      }
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        if (i < vectors) round = fold_vector(round, loaded[i].unpack(), first + i * kStep, kSize);
      }
    } else {
#pragma unroll(16 / kSize)
      for (int at = first; at < first + vectors * kStep; at += kStep) {
        round = fold_vector(round, share.read_run(at), at, kSize);
      }
    }
    state = Operator::combine(state, round);
    first += vectors * kStep;
  }
  if (first >= count) return state;
  return fold_vector(state, read_each(share, first, count - first), first, count - first);
}

template <class T, class Operator, template <class> class Share>
__global__ void __launch_bounds__(kThreads, 2)
    whole_kernel(const __grid_constant__ WholeParams params) {
  const bool clustered = params.totals == nullptr && params.blocks > 1;
#if __CUDA_ARCH__ >= 900
  if (clustered) __cluster_barrier_arrive_relaxed();
#endif
  const int64_t begin = int64_t{blockIdx.x} * params.share;
  const int count = min(params.count - begin, int64_t{params.share});
  wait_for_previous_kernel();
  const Share<T> share(static_cast<const T*>(params.values), begin, params.strides);
  const auto local = fold_share(Operator(params.reduction), share, count);
  auto total = Operator::widen(combine_block<Operator>(local), begin);
  if (params.totals != nullptr) {
    if (threadIdx.x == 0) static_cast<decltype(total)*>(params.totals)[blockIdx.x] = total;
    return;
  }
  if (clustered) total = combine_cluster<Operator>(total, params.blocks);
  store_total<Operator>(params, total);
}

template <class Operator>
__global__ void __launch_bounds__(kThreads)
    finish_kernel(const __grid_constant__ WholeParams params) {
  const auto* totals = static_cast<const typename Operator::Total*>(params.totals);
  wait_for_previous_kernel();
  const auto total = combine_totals<Operator>(threadIdx.x, params.blocks, kThreads,
                                              [&](int i) { return totals[i]; });
  store_total<Operator>(params, combine_block<Operator>(total));
}

Strides strides_of(const MatrixView& values, const Coord& size) {
  if (size.volume() <= 1 || (size.volume() == size.col && values.stride.col == 1)) return {};
  const auto divisor = [](int64_t value) { return Divisor(static_cast<int>(value)); };
  return {true,
          values.has_whole_vectors(size.col),
          values.stride,
          divisor(size.col),
          divisor(size.row),
          divisor(size.inner)};
}

}  // namespace

void reduce_whole(const MatrixView& values, const Coord& size, const Reduction& reduction,
                  const Buffer& out, Context& context) {
  const Policy& policy = policy_for(context);
  const int64_t count = size.volume();
  const int step = kThreads * kVectorBytes / size_of(values.dtype);
  const int64_t steps = std::max<int64_t>(ceil_div(count, step), 1);
  const Strides strides = strides_of(values, size);
  // Finding each value's address takes as long as a round of loads. No address may decide this.
  const bool by_element =
      strides.is_strided &&
      !MatrixView{nullptr, values.dtype, values.stride}.has_whole_vectors(size.col);
  const int64_t rounds = by_element ? steps : ceil_div(steps, kLoadsInFlight);
  const bool single_launch = rounds <= policy.cluster_size * policy.single_launch_rounds;
  const int most_blocks =
      single_launch ? policy.cluster_size : context.sm_count() * policy.blocks_per_sm;
  const int share = round_up(ceil_div(steps, most_blocks), by_element      ? 1
                                                           : single_launch ? 2
                                                                           : kLoadsInFlight) *
                    step;
  const int blocks = ceil_div(steps * step, share);
  WholeParams params{values.data, count, share, blocks, nullptr, reduction, out, strides};

  visit_reduction(values.dtype, reduction.op,
                  [&]<class T, class Operator>(Type<T>, Type<Operator>) {
                    if (!single_launch)
                      params.totals = context.allocate_array<typename Operator::Total>(blocks);
                    launch(params.strides.is_strided ? whole_kernel<T, Operator, StridedShare>
                                                     : whole_kernel<T, Operator, DenseShare>,
                           {blocks, kThreads, 0, single_launch ? blocks : 1}, params, context);
                    if (!single_launch)
                      launch(finish_kernel<Operator>, {1, kThreads}, params, context);
                  });
}

}  // namespace torch_ext::reduce
