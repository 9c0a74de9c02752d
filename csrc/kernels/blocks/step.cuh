// The pointwise step between the layers of an MLP, on vectors of matrices of type T.
#pragma once

#include "kernels/blocks/gating.h"
#include "kernels/core/activation.cuh"
#include "kernels/core/stream.cuh"

namespace torch_ext::blocks {

template <class T>
struct Gradients {
  WideVector<T> up, gate;
  // The values themselves, once more.
  WideVector<T> hidden;
};

// An activation's value and derivative at one point.
template <class T, class Kind>
struct Point {
  Kind kind;
  Wide<T> x;

  TX_DEVICE Wide<T> value() const { return kind.value(x); }
  TX_DEVICE Wide<T> backward(Wide<T> grad) const { return kind.backward(grad, x); }
};

// An epilogue is bound by its count of instructions, so for 16 bits the two share the gate, and
// skip what only fp32 needs.
template <Float16 T, class Kind>
requires std::is_base_of_v<activations::Gated<float, Kind>, Kind>
class Point<T, Kind> {
 public:
  TX_DEVICE Point(Kind /*kind*/, float x) : x_(finite_below(x)), gate_(Kind::gate(x_)) {}

  TX_DEVICE float value() const { return multiply(x_, gate_); }
  TX_DEVICE float backward(float grad) const {
    return grad * fmaf(x_, Kind::slope(x_, gate_), gate_);
  }

 private:
  // A pre-activation that overflowed fp16 would give -inf * 0.
  TX_DEVICE static float finite_below(float x) {
    if constexpr (std::is_same_v<T, __half>) {
      asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(-kSaturation));
    }
    return x;
  }

  float x_, gate_;
};

// Of one activation, without limits.
template <class T, class Kind>
struct Step {
  static constexpr int kSize = kVectorSize<T>;
  Kind kind;

  TX_DEVICE WideVector<T> forward(const WideVector<T>& up) const {
    return make_fragment<kSize>([&](int i) { return Point<T, Kind>{kind, up[i]}.value(); });
  }

  TX_DEVICE WideVector<T> forward(const WideVector<T>& up, const WideVector<T>& gate) const {
    const WideVector<T> activated = forward(gate);
    return make_fragment<kSize>([&](int i) { return multiply(activated[i], up[i]); });
  }

  TX_DEVICE Gradients<T> backward(const WideVector<T>& grad, const WideVector<T>& up) const {
    Gradients<T> out{};
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const Point<T, Kind> at{kind, up[i]};
      out.up[i] = at.backward(grad[i]);
      out.hidden[i] = at.value();
    }
    return out;
  }

  TX_DEVICE Gradients<T> backward(const WideVector<T>& grad, const WideVector<T>& up,
                                  const WideVector<T>& gate) const {
    Gradients<T> out;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const Point<T, Kind> at{kind, gate[i]};
      out.up[i] = multiply(grad[i], at.value());
      out.gate[i] = at.backward(multiply(grad[i], up[i]));
      out.hidden[i] = multiply(at.value(), up[i]);
    }
    return out;
  }
};

// Of any activation, with a branch for each vector.
template <class T>
struct AnyActivation {
  Activation activation;

  TX_DEVICE WideVector<T> forward(const auto&... x) const {
    return with_kind([&](const auto& step) { return step.forward(x...); });
  }
  TX_DEVICE Gradients<T> backward(const auto&... x) const {
    return with_kind([&](const auto& step) { return step.backward(x...); });
  }

 private:
  template <class Visit>
  TX_DEVICE auto with_kind(Visit visit) const {
    return activations::with_kind<Wide<T>>(
        activation, [&]<class Kind>(Kind kind) { return visit(Step<T, Kind>{kind}); });
  }
};

// Another step, with any limit and offset. A kernel that waits for memory has time for them.
template <class T, class Inner>
class Limited {
  static constexpr int kSize = kVectorSize<T>;

 public:
  TX_DEVICE Limited(const GatingIn<Wide<T>>& gating, Inner inner)
      : gating_(gating), inner_(inner) {}

  TX_DEVICE WideVector<T> forward(const WideVector<T>& up) const { return inner_.forward(up); }

  TX_DEVICE WideVector<T> forward(WideVector<T> up, WideVector<T> gate) const {
    if (gating_.changes_factors) change(up, gate);
    return inner_.forward(up, gate);
  }

  TX_DEVICE Gradients<T> backward(const WideVector<T>& grad, const WideVector<T>& up) const {
    return inner_.backward(grad, up);
  }

  TX_DEVICE Gradients<T> backward(const WideVector<T>& grad, WideVector<T> up,
                                  WideVector<T> gate) const {
    const unsigned clamped = gating_.changes_factors ? change(up, gate) : 0;
    auto out = inner_.backward(grad, up, gate);
    if (clamped == 0) return out;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (clamped >> 2 * i & 1) out.up[i] = 0;
      if (clamped >> 2 * i & 2) out.gate[i] = 0;
    }
    return out;
  }

 private:
  // Returns two bits for each value: whether `up` and `gate` were beyond the limit.
  TX_DEVICE unsigned change(WideVector<T>& up, WideVector<T>& gate) const {
    unsigned clamped = 0;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (fabs(up[i]) > gating_.limit) {
        up[i] = copysign(gating_.limit, up[i]);
        clamped |= 1 << 2 * i;
      }
      if (gate[i] > gating_.limit) {
        gate[i] = gating_.limit;
        clamped |= 2 << 2 * i;
      }
      up[i] += gating_.up_offset;
    }
    return clamped;
  }

  const GatingIn<Wide<T>>& gating_;
  Inner inner_;
};

// The hidden values of experts count with their row's score. Returns this thread's part of the
// score's gradient too.
template <class T>
TX_DEVICE Gradients<T> scored_backward(const auto& step, const WideVector<T>& grad,
                                       const WideVector<T>& up, const WideVector<T>& gate,
                                       Wide<T> score, Wide<T>& score_grad) {
  constexpr int kSize = kVectorSize<T>;
  auto out = step.backward(make_fragment<kSize>([&](int i) { return multiply(grad[i], score); }),
                           up, gate);
  score_grad = 0;
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    score_grad = fma(grad[i], out.hidden[i], score_grad);
    out.hidden[i] *= score;
  }
  return out;
}

// Calls body(step). In the Hopper kernel each activation gets a loop of its own.
template <class T, bool kIsPass, class Body>
TX_DEVICE void with_step(const GatingIn<Wide<T>>& gating, Body body) {
  if constexpr (kIsPass) {
    body(Limited<T, AnyActivation<T>>(gating, {gating.activation}));
  } else {
    activations::visit<float>(gating.activation,
                              [&]<class Kind>(Kind kind) { body(Step<T, Kind>{kind}); });
  }
}

}  // namespace torch_ext::blocks
