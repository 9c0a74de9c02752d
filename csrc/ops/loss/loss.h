// The operators linear_cross_entropy and linear_logprobs.
#pragma once

#include "ops/blocks/block.h"

namespace torch_ext::ops {

enum class LossReduction : uint8_t { Mean, Sum, None };

template <>
struct Field<LossReduction> {
  using Flat = std::string_view;

  static LossReduction parse(const char* op, Flat name);
  static Flat flatten(LossReduction reduction);
};

struct Loss {
  static constexpr const char* kName = "linear_cross_entropy";
  static constexpr const char* kForward = "_linear_cross_entropy_forward";
  static constexpr const char* kBackward = "_linear_cross_entropy_backward";
  Tensor input;   // [..., H]
  Tensor weight;  // [V, H]
  Tensor target;  // [...]
  OptionalTensor bias;
  LossReduction reduction = LossReduction::Mean;
  int64_t ignore_index = 0;
  double label_smoothing = 0;
  std::optional<double> softcap;
  // Only for linear_logprobs, whose first result is minus each token's loss.
  bool is_logprobs = false;
  double temperature = 1;
  bool statistics = false;

  static auto fields(auto& x) {
    return std::tie(x.input, x.weight, x.target, x.bias, x.reduction, x.ignore_index,
                    x.label_smoothing, x.softcap);
  }

  const char* caller() const { return is_logprobs ? "linear_logprobs" : kName; }
  ResultSpec check() const;
  Tensor run() const;
  // In differentiable operators: [tokens, V], after the cap and the temperature.
  Tensor logits() const;
  Tensor unfused() const;
  Tensor differentiate(const Loss& to) const;
  Loss autocast();
};

// It gives the log-probabilities, and with the statistics the entropy, is_top1 and the mean logit.
struct Logprobs : Loss {
  static constexpr const char* kName = "linear_logprobs";
  static constexpr const char* kForward = "_linear_logprobs_forward";
  static constexpr const char* kBackward = "_linear_logprobs_backward";

  Logprobs(Loss args = {}) : Loss(std::move(args)) {
    reduction = LossReduction::None;
    is_logprobs = true;
  }

  static auto fields(auto& x) {
    return std::tie(x.input, x.weight, x.target, x.bias, x.temperature, x.softcap, x.ignore_index,
                    x.statistics);
  }

  variable_list run() const;
  variable_list unfused() const;
  variable_list differentiate(const Logprobs& to) const;
  Logprobs autocast() { return Loss::autocast(); }
};

// Whether the input, the weight and the bias get gradients.
using Learns = std::array<bool, 3>;

}  // namespace torch_ext::ops
