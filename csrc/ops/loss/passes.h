// The two passes that linear_cross_entropy and linear_logprobs share.
#pragma once

#include "ops/loss/loss.h"

namespace torch_ext::ops {

// The operator's results, and then what the backward pass needs.
variable_list loss_forward(const Loss& args, const c10::SymInt& chunk_tokens, Learns wanted);

// An operator's forward pass, as a step of its autograd.
template <class Op>
struct ForwardOf {
  static constexpr const char* kName = Op::kForward;
  Op args;
  c10::SymInt chunk_tokens;
  Learns wanted{};

  static auto fields(auto& x) {
    return std::tuple_cat(Op::fields(x.args), std::tie(x.chunk_tokens, x.wanted));
  }

  variable_list run() const { return loss_forward(args, chunk_tokens, wanted); }
};

struct LossGradients {
  c10::SymInt chunk_tokens;
  // Of the first result.
  Tensor grad;
  at::TensorList state;
  // Of the input, the weight and the bias, each if it is wanted.
  std::array<OptionalDtype, 3> dtypes;
  TensorOrNone entropy_grad;

  std::tuple<Tensor, Tensor, Tensor> of(const Loss& args) const;
};

template <class Op>
struct BackwardOf {
  static constexpr const char* kName = Op::kBackward;
  Op args;
  LossGradients wanted;

  static auto fields(auto& x) {
    auto& [chunk_tokens, grad, state, dtypes, entropy_grad] = x.wanted;
    const auto shared = std::tuple_cat(
        Op::fields(x.args), std::tie(chunk_tokens, grad, state, dtypes[0], dtypes[1], dtypes[2]));
    if constexpr (std::is_same_v<Op, Logprobs>) {
      return std::tuple_cat(shared, std::tie(entropy_grad));
    } else {
      return shared;
    }
  }

  std::tuple<Tensor, Tensor, Tensor> run() const { return wanted.of(args); }
};

}  // namespace torch_ext::ops
