// The steps of the two layers in the operands' own precision.
//
// An MLP's matrices between the layers are [1 or 2, tokens, inner padded to lines], that of `up`
// first, and a compiler traces its backward pass. Those of experts are [places, 1 or 2 * inner].
#pragma once

#include "ops/blocks/two_layers.h"

namespace torch_ext::ops {

// The product that a step follows: input @ weight.mT + bias. A gate's lies beside it.
struct Layer {
  const Operand& input;
  Tensor weight, gate;
  OptionalTensor bias;
  const Experts& experts;
  bool is_interleaved = false;
  // Experts have at most one, with a weight for each.
  Terms terms;
  bool is_done = false;

  // Otherwise it is in memory before the step is called.
  bool is_left_to_step() const;
};

// The matrices of the step's backward pass, without padding. Those not wanted are undefined.
struct StepGradients {
  Factors pre_activations, grads;
  Tensor hidden, bias_grads, score_grads;
};

// They never see an empty hidden matrix. `product` may be undefined if it is left to them.
void step_forward_cuda(const Layer& layer, const Tensor& product, const Gating& gating,
                       const Tensor& hidden);
void step_backward_cuda(const Layer& layer, const Tensor& product, const Gating& gating,
                        const StepGradients& out);
// The product of experts with a term, which is left to it.
Tensor adapted_experts_cuda(const Layer& layer);
// x.T @ y for each group, where one of the two is gathered.
Tensor sum_over_gathered_cuda(const Operand& x, const Operand& y, const Experts& experts,
                              at::ScalarType dtype);

// Of an MLP. Both factors lie in each row, as one product leaves them.
Tensor empty_pre_activations(int64_t count, const c10::SymInt& tokens, const c10::SymInt& inner,
                             const Tensor& like);

class OwnLayers final : public TwoLayers {
 public:
  using TwoLayers::TwoLayers;

  // For a kernel: the gradients of the pre-activations, the hidden values, and the gradients of an
  // MLP's biases or of the experts' scores.
  std::tuple<Tensor, Tensor, Tensor> step_backward(const Operand& grad,
                                                   const Tensor& pre_activations, bool wants_hidden,
                                                   OptionalDtype bias_dtype) const;
  // The gradients of the first layer's adapter, after those of the pre-activations.
  void through_first_adapter(const Tensor& grad, const Tensor& input) const;
  // The rows of the experts' second layer, without a bias, from hidden values times their scores,
  // and what the forward pass kept.
  Tensor experts_again(const Tensor& hidden) const;

 private:
  Operand operand_of(const Tensor& rows, const Wanted& layouts,
                     const c10::SymInt& cols) const override;
  std::pair<Tensor, Operand> to_hidden(const Operand& input, const Factors& bias,
                                       bool keeps) const override;
  Tensor from_hidden(const Operand& hidden, const GemmArgs& last,
                     const Tensor& like) const override;
  Gradients through_hidden(Operand& grad, const Tensor& pre_activations,
                           const Request& wanted) const override;
  Tensor to_input(Operand& grads, at::ScalarType dtype) const override;
  Tensor sum_over_rows(const Operand& x, const Operand& y, at::ScalarType dtype) const override;
  Factors first_gradients(const Operand& grads, const Operand& input,
                          const Request& wanted) const override;
  Factors bias_gradients(const Operand& grads, at::ScalarType dtype) const override;

  // Null if that layer of the experts has none.
  ExpertAdapter* adapter_of(size_t layer) const;
  // What that adapter adds to its layer, for which it first makes its thin product, and to the
  // gradient of the layer's input.
  Terms term_of(size_t layer, const Tensor& rows) const;
  Terms term_of_gradient(size_t layer) const;
  // rows @ weight.mT + bias for each expert, with any term.
  Tensor adapted(const Tensor& rows, const Tensor& weight, const OptionalTensor& bias,
                 const Terms& term) const;

  Tensor empty_between(int64_t count, const c10::SymInt& rows, const Tensor& like) const;
  Tensor unpadded(const Tensor& matrices) const;
  Tensor matrix_in(const Tensor& single) const;
  Factors factors_in(const Tensor& matrices) const;
  Tensor grouped(const Tensor& a, const Tensor& b, const OptionalTensor& bias = {},
                 OptionalDtype dtype = {}) const;
};

// The private operators of an MLP's passes, around which a compiler traces.

// The first layer of one with adapters. It gives the hidden values, and then the pre-activations if
// it keeps those.
struct MlpHiddenForward {
  static constexpr const char* kName = "_mlp_hidden_forward";
  Tensor input, up;
  TensorOrNone gate, up_bias, gate_bias;
  Gating gating;
  bool keeps;
  Terms terms;

  static auto fields(auto& x) {
    return std::tie(x.input, x.up, x.gate, x.up_bias, x.gate_bias, x.gating.activation, x.keeps,
                    x.gating.limit, x.gating.up_offset, x.terms.inputs, x.terms.weights);
  }

  variable_list run() const;
};

struct MlpHiddenBackward {
  static constexpr const char* kName = "_mlp_hidden_backward";
  Tensor grad, down, pre_activations;
  Gating gating;
  bool wants_hidden;
  OptionalDtype bias_dtype;
  // As in Layers, with at most one term.
  TensorOrNone term_input, term_weight, hidden_grad;

  static auto fields(auto& x) {
    return std::tie(x.grad, x.down, x.pre_activations, x.gating.activation, x.wants_hidden,
                    x.bias_dtype, x.gating.limit, x.gating.up_offset, x.term_input, x.term_weight,
                    x.hidden_grad);
  }

  // As OwnLayers::step_backward.
  std::tuple<Tensor, Tensor, Tensor> run() const;
};

// grads[0] @ up + grads[1] @ gate.
struct MlpInputBackward {
  static constexpr const char* kName = "_mlp_input_backward";
  Tensor grads, up, gate;
  at::ScalarType dtype;

  static auto fields(auto& x) { return std::tie(x.grads, x.up, x.gate, x.dtype); }

  Tensor run() const;
};

}  // namespace torch_ext::ops
