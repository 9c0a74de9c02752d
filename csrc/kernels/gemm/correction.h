// A cost model errs by a tenth where limits meet. A small neural network, fitted to the same
// timings, corrects its estimates for the plans that have a chance.
#pragma once

#include <cmath>
#include <limits>
#include <span>

#include "kernels/gemm/power.h"

namespace torch_ext::gemm {

// These three are also in benchmarks/refit/network.py. A plan has a chance if the model puts it
// within that factor of the fastest, and among so many. The last bounds a correction's logarithm.
inline constexpr double kShortlistFactor = 1.35;
inline constexpr size_t kShortlistLength = 48;
inline constexpr float kLargestCorrection = 0.5F;

template <size_t kCount>
using Features = std::array<float, kCount>;

template <size_t kInputs, size_t kOutputs>
struct Layer {
  std::array<Features<kOutputs>, kInputs> weights;
  Features<kOutputs> biases;

  // With a ReLU on its inputs.
  Features<kOutputs> operator()(const Features<kInputs>& x) const {
    Features<kOutputs> y = biases;
    for (size_t i = 0; i < kInputs; ++i) {
      if (x[i] <= 0) continue;
      for (size_t j = 0; j < kOutputs; ++j) y[j] += x[i] * weights[i][j];
    }
    return y;
  }
};

template <size_t kInputs, size_t kWidth>
struct Network {
  // They map the range that the timings cover to [0, 1]. Beyond it, a feature counts as at its end.
  Features<kInputs> least, scale;
  Layer<kInputs, kWidth> first;
  Layer<kWidth, kWidth / 2> second;
  Layer<kWidth / 2, 1> last;

  double factor(Features<kInputs> x) const {
    for (size_t i = 0; i < kInputs; ++i) x[i] = std::min((x[i] - least[i]) * scale[i], 1.0F);
    return std::exp(std::clamp(last(second(first(x)))[0], -kLargestCorrection, kLargestCorrection));
  }
};

inline double log2_of(auto x) { return std::log2(static_cast<double>(x)); }

// The share of its tiles that a side fills.
inline double filled(int64_t side, int tile) {
  return static_cast<double>(side) / static_cast<double>(round_up(side, tile));
}

// A kernel's own features, and then those of the product as the kernel sees it.
auto features_with(const Shape& x, int bytes, auto... own) {
  const auto list = [](auto... values) { return std::array{static_cast<float>(values)...}; };
  return list(own..., log2_of(x.batch), log2_of(x.m), log2_of(x.n), log2_of(x.k), log2_of(bytes),
              log2_of(x.batch * (x.m + x.n) * x.k * bytes), x.a.k_major, x.b.k_major,
              x.a.rows_on_lines, x.b.rows_on_lines, x.a.is_unaligned, x.b.is_unaligned,
              log2_of(x.out_bytes), log2_of(x.batch * x.m * x.n * x.out_bytes), x.out_by_vector,
              x.c_bytes > 0, x.smooth_activation, x.memory_slowness());
}

template <class AnyPlan>
struct Choice {
  AnyPlan plan;
  double time = std::numeric_limits<double>::infinity();
};

// By model_times and estimate_time, which each kind of plan has. No plan wins unless it is faster
// than the `rival`, a time.
template <class AnyShape, class AnyPlan>
Choice<AnyPlan> fastest_of(const AnyShape& shape, const std::vector<AnyPlan>& plans,
                           double rival = std::numeric_limits<double>::infinity()) {
  std::vector<std::pair<double, size_t>> order(plans.size());
  for (size_t i = 0; i < plans.size(); ++i) order[i] = {model_times(shape, plans[i]).total, i};
  const auto shortlist = std::span(order).first(std::min(order.size(), kShortlistLength));
  std::ranges::partial_sort(order, order.begin() + std::ssize(shortlist));
  Choice<AnyPlan> best{{}, rival};
  for (const auto& [modelled, i] : shortlist) {
    if (modelled > kShortlistFactor * std::min(shortlist.front().first, rival)) break;
    double time = estimate_time(shape, plans[i]);
    if constexpr (std::is_same_v<AnyPlan, Plan>) time *= power_factor(shape, plans[i]);
    if (time < best.time) best = {plans[i], time};
  }
  return best;
}

}  // namespace torch_ext::gemm
