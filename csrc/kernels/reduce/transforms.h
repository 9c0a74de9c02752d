// Functions that write a value for every row from a reduction of its segment: expand, softmax and
// the gradients of the reductions.
//
// A transform reads kInputs tensors of rows, x and w. Its Operator reduces term(x, w); `prepare`
// turns that total and the segment's own value, y, into what `apply` needs for each row.
#pragma once

#include "kernels/reduce/operators.h"

namespace torch_ext::reduce {

enum class TransformKind : uint8_t {
  Expand,
  Softmax,
  SoftmaxGradient,
  ExtremeGradient,
  ProductGradient
};

// y for every row, or y / rows for Op::Mean. It reduces nothing.
template <class V>
struct Expand {
  static constexpr int kInputs = 0;
  using Operator = Sum<V>;

  TX_HOST_DEVICE static V term(V x, V /*w*/) { return x; }
  TX_HOST_DEVICE static V prepare(const Reduction& r, V /*total*/, V y, int64_t rows) {
    return r.op == Op::Mean ? y / static_cast<V>(rows) : y;
  }
  TX_HOST_DEVICE static V apply(V prepared, V /*x*/, V /*w*/) { return prepared; }
};

// The base of transforms that reduce x itself.
template <class V>
struct OfOneInput {
  static constexpr int kInputs = 1;
  TX_HOST_DEVICE static V term(V x, V /*w*/) { return x; }
};

// y * softmax(x), which is also the gradient of logsumexp.
template <class V>
struct Softmax : OfOneInput<V> {
  using Operator = LogSumExp<V>;

  TX_HOST_DEVICE static Pair<V> prepare(const Reduction& /*r*/, Pair<V> total, V y,
                                        int64_t /*rows*/) {
    return {total.first, y / total.second};
  }
  TX_HOST_DEVICE static V apply(Pair<V> prepared, V x, V /*w*/) {
    return exponential(x - prepared.first) * prepared.second;
  }
};

// x is the softmax and w its upstream gradient.
template <class V>
struct SoftmaxGradient {
  static constexpr int kInputs = 2;
  using Operator = Sum<V>;

  TX_HOST_DEVICE static V term(V x, V w) { return x * w; }
  TX_HOST_DEVICE static V prepare(const Reduction& /*r*/, V total, V /*y*/, int64_t /*rows*/) {
    return total;
  }
  TX_HOST_DEVICE static V apply(V prepared, V x, V w) { return x * (w - prepared); }
};

// The extreme value, and how many rows have it.
template <class V>
struct CountTies : TaggedExtreme<V> {
  using TaggedExtreme<V>::TaggedExtreme;
  using typename TaggedExtreme<V>::Local;
  using typename TaggedExtreme<V>::Total;

  template <class State>
  TX_HOST_DEVICE static State combine(State a, State b) {
    return {max_or_nan(a.value, b.value),
            (beats(b.value, a.value) ? 0 : a.tag) + (beats(a.value, b.value) ? 0 : b.tag)};
  }
  TX_HOST_DEVICE Local fold(Local state, V value, int /*position*/) const {
    return combine(state, Local{this->order(value), 1});
  }
  TX_HOST_DEVICE static Total widen(Local state, int64_t /*origin*/) {
    return {state.value, state.tag};
  }
};

// Tied extremes share y evenly, and get nothing if `initial` beats them.
template <class V>
struct ExtremeGradient : OfOneInput<V> {
  using Operator = CountTies<V>;

  TX_HOST_DEVICE static Pair<V> prepare(const Reduction& r, Tagged<V, int64_t> total, V y,
                                        int64_t rows) {
    const Order<V> order(r.op);
    const bool beaten = beats(order(r.initial.as<V>()), total.value);
    // Neutral values tie with the lowest one, but then all rows do.
    const int64_t ties = total.value == kLowest<V> ? rows : total.tag;
    return {order(total.value), beaten ? 0 : y / static_cast<V>(ties)};
  }
  TX_HOST_DEVICE static V apply(Pair<V> prepared, V x, V /*w*/) {
    return x == prepared.first || x != x ? prepared.second : 0;
  }
};

// A product from which any one factor can be taken out again. Zeros, infinities and NaNs cannot be
// divided out, so the tag records them: a bit for each kind, and a higher one if it came twice.
template <class V>
struct SeparableProduct : Positionless<V, Tagged<V, int>> {
  using State = Tagged<V, int>;
  static constexpr int kZero = 1;
  static constexpr int kInfinite = 2;
  static constexpr int kNan = 4;
  static constexpr int kKinds = 3;

  TX_HOST_DEVICE explicit SeparableProduct(const Reduction& /*r*/) {}
  TX_HOST_DEVICE static State identity() { return {1, 0}; }
  TX_HOST_DEVICE static V neutral() { return 1; }
  TX_HOST_DEVICE static State of(V x) {
    const int kind =
        (x == 0 ? kZero : 0) | (std::abs(x) == -kLowest<V> ? kInfinite : 0) | (x != x ? kNan : 0);
    return {kind == 0 ? x : std::copysign(V{1}, x), kind};
  }
  TX_HOST_DEVICE static State combine(State a, State b) {
    return {a.value * b.value, a.tag | b.tag | (a.tag & b.tag & ((1 << kKinds) - 1)) << kKinds};
  }
  TX_HOST_DEVICE static State fold(State state, V value, int /*position*/) {
    return combine(state, of(value));
  }
  TX_HOST_DEVICE static V without(State total, V x) {
    const State own = of(x);
    const int kinds = (total.tag & ~own.tag) | total.tag >> kKinds;
    const V special = ((kinds & kZero) != 0 ? V{0} : V{1}) *
                      ((kinds & kInfinite) != 0 ? -kLowest<V> : V{1}) *
                      ((kinds & kNan) != 0 ? std::numeric_limits<V>::quiet_NaN() : V{1});
    const V ordinary = total.value / own.value;
    return special == 1 ? ordinary : special * std::copysign(V{1}, ordinary);
  }
};

// y times the product of the other rows.
template <class V>
struct ProductGradient : OfOneInput<V> {
  using Operator = SeparableProduct<V>;
  using State = typename Operator::State;

  TX_HOST_DEVICE static State prepare(const Reduction& r, State total, V y, int64_t /*rows*/) {
    return Operator::fold(Operator::fold(total, r.initial.as<V>(), 0), y, 0);
  }
  TX_HOST_DEVICE static V apply(State prepared, V x, V /*w*/) {
    return Operator::without(prepared, x);
  }
};

template <class Transform>
using Prepared = decltype(Transform::prepare({}, {}, 0, 0));

// Calls visit(Type<Transform>{}) for the transform of rows of the floating type T.
template <class T, class Visit>
void visit_transform(TransformKind kind, Visit visit) {
  using V = ComputeType<T>;
  switch (kind) {
    case TransformKind::Expand:
      return visit(Type<Expand<V>>{});
    case TransformKind::Softmax:
      return visit(Type<Softmax<V>>{});
    case TransformKind::SoftmaxGradient:
      return visit(Type<SoftmaxGradient<V>>{});
    case TransformKind::ExtremeGradient:
      return visit(Type<ExtremeGradient<V>>{});
    case TransformKind::ProductGradient:
      return visit(Type<ProductGradient<V>>{});
  }
}

}  // namespace torch_ext::reduce
