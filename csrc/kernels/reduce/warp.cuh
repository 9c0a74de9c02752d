// What the device-wide and the segmented kernels share: combining lanes, and storing results.
#pragma once

#include "kernels/core/launch.cuh"
#include "kernels/core/stream.cuh"
#include "kernels/reduce/operators.h"
#include "kernels/reduce/policy.h"

namespace torch_ext::reduce {

inline const Policy& policy_for(const Context& context) {
  return context.target() >= Target::Clusters ? kHopperPolicy : kPortablePolicy;
}

// Applies move(number) to a number or to both of a pair.
template <class State, class Move>
TX_DEVICE State move_state(State state, Move move) {
  if constexpr (std::is_arithmetic_v<State>) {
    return move(state);
  } else {
    const auto [first, second] = state;
    return {move(first), move(second)};
  }
}

template <class State>
TX_DEVICE State shuffle(State state, int lane) {
  return move_state(state, [lane](auto number) { return __shfl_sync(kAllLanes, number, lane); });
}

template <class State>
TX_DEVICE State shuffle_xor(State state, int mask) {
  return move_state(state, [=](auto number) { return __shfl_xor_sync(kAllLanes, number, mask); });
}

// Combines the lanes that differ only in bits [low, high) of their index. Each gets the result.
template <class Operator, class State, int kSize>
TX_DEVICE void combine_lanes(Fragment<State, kSize>& states, int low, int high) {
  const auto step = [&](int bit) {
#pragma unroll
    for (int i = 0; i < kSize; ++i)
      states[i] = Operator::combine(states[i], shuffle_xor(states[i], 1 << bit));
  };
  // Fragments are left rolled, to keep the code small.
#pragma unroll(kSize == 1 ? 5 : 1)
  for (int bit = 0; bit < 5; ++bit) {
    if (low + bit >= high) break;
    step(low + bit);
  }
}

// Combines load(first), load(first + step), ... below `end`, in that order.
template <class Operator, class Load>
TX_DEVICE auto combine_totals(int first, int end, int step, Load load) {
  auto total = total_identity<Operator>();
  for (; first < end; first += kLoadsInFlight * step) {
    const auto loaded = make_fragment<kLoadsInFlight>([&](int i) {
      return first + i * step < end ? load(first + i * step) : total_identity<Operator>();
    });
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) total = Operator::combine(total, loaded[i]);
  }
  return total;
}

// Floating results may be stored as any floating type, and integers as either integer type.
template <class Result, int kSize>
TX_DEVICE void store_results(const Buffer& out, int64_t index,
                             const Fragment<Result, kSize>& results) {
  const auto store_typed = [&]<class T>(Type<T>) {
    store_vector(static_cast<T*>(out.data) + index, convert_each<T>(results));
  };
  if constexpr (std::is_integral_v<Result>) {
    out.dtype == DType::Int64 ? store_typed(Type<int64_t>{}) : store_typed(Type<int32_t>{});
  } else {
    visit_floating(out.dtype, store_typed);
  }
}

// Calls visit(Type<T>{}, Type<Operator>{}).
template <class Visit>
void visit_reduction(DType dtype, Op op, Visit visit) {
  const auto with_type = [&]<class T>(Type<T> type) {
    visit_operator<T>(op, [&](auto operator_type) { visit(type, operator_type); });
  };
  if (dtype == DType::Int32) return with_type(Type<int32_t>{});
  if (dtype == DType::Int64) return with_type(Type<int64_t>{});
  visit_floating(dtype, with_type);
}

}  // namespace torch_ext::reduce
