// The reduction operators, shared by the device-wide, the segmented and the CPU code.
//
// An operator folds values into a Local state, in order of their 32-bit position in a run of rows.
// `widen` turns that into a Total for the whole segment. `combine` takes either, and is
// commutative bit for bit, so all lanes of a butterfly end up with the same state. Folding the
// value `neutral` changes no result.
#pragma once

#include <cmath>
#include <limits>
#include <type_traits>

#include "kernels/core/common.h"

namespace torch_ext::reduce {

enum class Op { Sum, Mean, Prod, Min, Max, ArgMin, ArgMax, LogSumExp };

// A number in each type that a kernel computes in: a double cannot hold every int64.
class Number {
 public:
  Number() = default;
  Number(double real, int64_t integer)
      : real_(real), integer_(integer), single_(static_cast<float>(real)) {}

  template <class T>
  TX_HOST_DEVICE T as() const {
    if constexpr (std::is_integral_v<T>)
      return static_cast<T>(integer_);
    else if constexpr (std::is_same_v<T, float>)
      return single_;
    else
      return real_;
  }

 private:
  double real_ = 0;
  int64_t integer_ = 0;
  float single_ = 0;
};

struct Reduction {
  Op op = Op::Sum;
  Number initial;  // The operator's identity if the user gave none.
  Number empty;    // The result for no rows.
};

// The type that T is computed in: 16-bit floats are widened.
template <class T>
using ComputeType = std::conditional_t<sizeof(T) == 2, float, T>;

template <class V>
inline constexpr V kLowest = std::is_integral_v<V> ? std::numeric_limits<V>::lowest()
                                                   : -std::numeric_limits<V>::infinity();

template <class V>
TX_HOST_DEVICE V max_or_nan(V a, V b) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<V, float>) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
#endif
  return a > b || a != a ? a : b;
}

// For x <= 0, where the fast exponential errs about as much as the rounding of x does.
template <class V>
TX_HOST_DEVICE V exponential(V x) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<V, float>) return __expf(x);
#endif
  return std::exp(x);
}

// Reverses the order of values for min and argmin, which then share the code of max and argmax.
template <class V>
class Order {
 public:
  TX_HOST_DEVICE explicit Order(Op op) : sign_(op == Op::Min || op == Op::ArgMin ? -1 : 1) {}

  // Its own inverse.
  TX_HOST_DEVICE V operator()(V value) const {
    if constexpr (std::is_integral_v<V>) {
      return value ^ (sign_ >> 1);
    } else {
      return value * sign_;
    }
  }

 private:
  V sign_;
};

// The base of operators whose state holds no position or count.
template <class V, class State = V>
struct Positionless {
  using Value = V;
  using Local = State;
  using Total = State;
  TX_HOST_DEVICE static State widen(State state, int64_t /*origin*/) { return state; }
};

// Integers are unsigned here, so that overflow wraps as it does in PyTorch.
template <class V>
using Wrapping = std::conditional_t<std::is_integral_v<V>, uint64_t, V>;

template <class V>
struct Sum : Positionless<V> {
  V initial;
  bool mean;

  TX_HOST_DEVICE explicit Sum(const Reduction& r)
      : initial(r.initial.as<V>()), mean(r.op == Op::Mean) {}
  TX_HOST_DEVICE static V identity() { return 0; }
  TX_HOST_DEVICE static V neutral() { return 0; }
  TX_HOST_DEVICE static V combine(V a, V b) { return Wrapping<V>(a) + Wrapping<V>(b); }
  TX_HOST_DEVICE static V fold(V state, V value, int /*position*/) { return combine(state, value); }
  TX_HOST_DEVICE V finalize(V total, int64_t rows) const {
    if constexpr (!std::is_integral_v<V>) {
      if (mean) return total / static_cast<V>(rows);
    }
    return combine(total, initial);
  }
};

template <class V>
struct Product : Positionless<V> {
  V initial;

  TX_HOST_DEVICE explicit Product(const Reduction& r) : initial(r.initial.as<V>()) {}
  TX_HOST_DEVICE static V identity() { return 1; }
  TX_HOST_DEVICE static V neutral() { return 1; }
  TX_HOST_DEVICE static V combine(V a, V b) { return Wrapping<V>(a) * Wrapping<V>(b); }
  TX_HOST_DEVICE static V fold(V state, V value, int /*position*/) { return combine(state, value); }
  TX_HOST_DEVICE V finalize(V total, int64_t /*rows*/) const { return combine(total, initial); }
};

template <class V>
struct Extreme : Positionless<V> {
  Order<V> order;
  V initial;

  TX_HOST_DEVICE explicit Extreme(const Reduction& r)
      : order(r.op), initial(order(r.initial.as<V>())) {}
  TX_HOST_DEVICE static V identity() { return kLowest<V>; }
  TX_HOST_DEVICE V neutral() const { return order(kLowest<V>); }
  TX_HOST_DEVICE static V combine(V a, V b) { return max_or_nan(a, b); }
  TX_HOST_DEVICE V fold(V state, V value, int /*position*/) const {
    return combine(state, order(value));
  }
  TX_HOST_DEVICE V finalize(V total, int64_t /*rows*/) const {
    return order(combine(total, initial));
  }
};

// A value with a position or a count.
template <class V, class Integer>
struct alignas(sizeof(V) + sizeof(Integer) == 8 ? 8 : 16) Tagged {
  V value;
  Integer tag;
};

// The order of arg results and ties, in which NaN is greatest.
template <class V>
TX_HOST_DEVICE bool beats(V a, V b) {
  return !(a <= b) & (b == b);  // Not &&, which would compile to a branch.
}

// An extreme value with a whole number beside it.
template <class V>
struct TaggedExtreme {
  using Value = V;
  using Local = Tagged<V, int>;
  using Total = Tagged<V, int64_t>;
  Order<V> order;

  TX_HOST_DEVICE explicit TaggedExtreme(const Reduction& r) : order(r.op) {}
  TX_HOST_DEVICE static Local identity() { return {kLowest<V>, 0}; }
  TX_HOST_DEVICE V neutral() const { return order(kLowest<V>); }
};

template <class V>
struct ArgExtreme : TaggedExtreme<V> {
  using TaggedExtreme<V>::TaggedExtreme;
  using typename TaggedExtreme<V>::Local;
  using typename TaggedExtreme<V>::Total;

  TX_HOST_DEVICE Local fold(Local state, V value, int position) const {
    const bool wins = beats(this->order(value), state.value);
    return {wins ? this->order(value) : state.value, wins ? position : state.tag};
  }
  template <class State>
  TX_HOST_DEVICE static State combine(State a, State b) {
    const bool b_wins = beats(b.value, a.value) | (!beats(a.value, b.value) & (b.tag < a.tag));
    return {b_wins ? b.value : a.value, b_wins ? b.tag : a.tag};
  }
  TX_HOST_DEVICE static Total widen(Local state, int64_t origin) {
    return {state.value, origin + state.tag};
  }
  // If nothing beat the identity, all rows are equal, and the first one wins.
  TX_HOST_DEVICE static int64_t finalize(Total total, int64_t /*rows*/) {
    return total.value == kLowest<V> ? 0 : total.tag;
  }
};

template <class V>
struct alignas(2 * sizeof(V)) Pair {
  V first;
  V second;
};

// The state is the maximum and the sum of exp(value - maximum).
template <class V>
struct LogSumExp : Positionless<V, Pair<V>> {
  TX_HOST_DEVICE explicit LogSumExp(const Reduction& /*r*/) {}
  TX_HOST_DEVICE static Pair<V> identity() { return {kLowest<V>, 0}; }
  TX_HOST_DEVICE static V neutral() { return kLowest<V>; }
  TX_HOST_DEVICE static Pair<V> combine(Pair<V> a, Pair<V> b) {
    // Two equal infinities have no difference.
    const V factor = a.first == b.first ? 1 : exponential(-std::abs(a.first - b.first));
    const Pair<V> high = a.first < b.first ? b : a;
    return {high.first, (a.first < b.first ? a.second : b.second) * factor + high.second};
  }
  TX_HOST_DEVICE static Pair<V> fold(Pair<V> state, V value, int /*position*/) {
    return combine(state, {value, 1});
  }
  TX_HOST_DEVICE static V finalize(Pair<V> total, int64_t /*rows*/) {
    return total.first + std::log(total.second);
  }
};

template <class Operator>
TX_HOST_DEVICE typename Operator::Total total_identity() {
  return Operator::widen(Operator::identity(), 0);
}

template <class Operator>
TX_HOST_DEVICE auto result_of(const Reduction& reduction, typename Operator::Total total,
                              int64_t rows) {
  const auto result = Operator(reduction).finalize(total, rows);
  return rows == 0 ? reduction.empty.as<std::remove_const_t<decltype(result)>>() : result;
}

// Calls visit(Type<Operator>{}) for the operator that reduces values of type T.
template <class T, class Visit>
void visit_operator(Op op, Visit visit) {
  using V = ComputeType<T>;
  using Wide = std::conditional_t<std::is_integral_v<T>, int64_t, V>;
  if (op == Op::Sum || op == Op::Mean) {
    visit(Type<Sum<Wide>>{});
  } else if (op == Op::Prod) {
    visit(Type<Product<Wide>>{});
  } else if (op == Op::Min || op == Op::Max) {
    visit(Type<Extreme<V>>{});
  } else if (op == Op::ArgMin || op == Op::ArgMax) {
    visit(Type<ArgExtreme<V>>{});
  } else if constexpr (!std::is_integral_v<T>) {
    visit(Type<LogSumExp<V>>{});
  }
}

}  // namespace torch_ext::reduce
