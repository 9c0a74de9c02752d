// The passes through the two layers of an MLP, for one set of weights or for experts. A precision
// supplies the steps.
#pragma once

#include "ops/common/gating.h"
#include "ops/products/segments.h"
#include "ops/quantize/precision.h"
#include "ops/quantize/quantize.h"

namespace torch_ext::ops {

// The matrices between the experts' layers have a row for each place. An expert's places are its
// group. All is undefined for an MLP.
struct Experts {
  // Where each group starts, each place's token, and each slot's place.
  Tensor offsets, tokens, places;
  c10::SymInt slots_per_token;
  // What a slot counts for: by place, and by slot. A pass needs only one of the two.
  Tensor scores, weights;

  explicit operator bool() const { return offsets.defined(); }

  // Adds up each token's rows, into `shape`. `index` and any `factors` are by slot.
  Tensor sum_by_token(const Tensor& rows, const Tensor& index, const Tensor& factors,
                      c10::SymIntArrayRef shape, at::ScalarType dtype) const;
};

// One pass through an adapter of experts: a is [E, r, K], and b, with its scale, [E, N, r]. The
// forward pass sets the thin product, by place, and the backward pass the gradients.
struct ExpertAdapter {
  Tensor a, b, thin, thin_grad, a_grad, b_grad;
};
// Of up and of down. Either may be undefined.
using ExpertAdapters = std::array<ExpertAdapter, 2>;

// In FP8: the transposed weights, where the forward pass has made them for the backward pass.
struct KeptWeights {
  Quantized first, down;
};

// A pass needs only the weights that it multiplies by.
struct Layers {
  // Experts have both factors in `up`, as factors_of takes them apart.
  Tensor up, gate, down;
  Gating gating;
  Experts experts;
  bool is_interleaved = false;
  // What an MLP's adapters add to the product that the step follows, in either pass.
  Terms terms;
  // In the backward pass: that product, if the caller has made it.
  Tensor hidden_grad;
  ExpertAdapters* expert_adapters = nullptr;
  // For an MLP in FP8: its input, if the caller has quantised it, and a place for those weights.
  Layouts* quantized_input = nullptr;
  KeptWeights* kept_weights = nullptr;

  bool is_gated() const { return gate.defined() || experts; }
  c10::SymInt inner_width() const { return down.defined() ? down.sym_size(-1) : up.sym_size(0); }
};

// A matrix in the form that a precision's products take.
struct Operand {
  Tensor values;
  // Its rows are tokens, which the product gathers.
  bool is_gathered = false;
  // In FP8. Beside `values`, only the sums may be there, as the gradients of the biases.
  Layouts layouts;
};

// Which gradients are wanted: those that have a type.
struct Request {
  OptionalDtype input, up, gate, down, up_bias, gate_bias;
  bool scores = false;
  // For a caller that goes on by itself.
  bool pre_activations = false, hidden = false;
  // A weight's gradient lies as the weight does, so that autograd keeps it without a copy.
  bool up_by_columns = false, down_by_columns = false;

  // For those that are computed together.
  OptionalDtype first() const { return widest(up, gate); }
  OptionalDtype bias() const { return widest(up_bias, gate_bias); }
  bool passes_hidden() const { return input || first() || bias() || scores || pre_activations; }

 private:
  static OptionalDtype widest(OptionalDtype x, OptionalDtype y) {
    return x && y ? c10::promoteTypes(*x, *y) : x ? x : y;
  }
};

struct Gradients {
  Tensor input, down;
  Factors first, bias;
  // By place.
  Tensor scores;
  // The gradient of the pre-activations, and the hidden values times their scores.
  Operand pre_activations, hidden;
};

class TwoLayers : protected Layers {
 public:
  explicit TwoLayers(Layers layers) : Layers(std::move(layers)) {}
  virtual ~TwoLayers() = default;

  static std::unique_ptr<TwoLayers> in(Precision precision, Layers layers);

  // Only the result is there unless the pass `keeps`.
  struct Forward {
    Tensor result, pre_activations;
    // For an MLP's first weights' gradient.
    Operand input;
    // Only between the two halves.
    Operand hidden;
  };

  // `last` is the epilogue of the second layer.
  Forward forward(const Tensor& input, const Factors& bias, const GemmArgs& last, bool keeps) const;
  // The same in two halves. The first gives all but the result.
  Forward first_forward(const Tensor& input, const Factors& bias, bool keeps) const;
  Tensor down_forward(Operand hidden, const GemmArgs& last, const Tensor& input) const;

  // The backward pass in two halves, between which a caller may free the pre-activations.
  Gradients down_backward(const Tensor& grad, const Tensor& pre_activations,
                          const Request& wanted) const;
  // `input` is the one that was kept, or else has the input's own rows as its values.
  void first_backward(const Operand& input, c10::SymIntArrayRef input_shape, const Request& wanted,
                      Gradients& out) const;

 protected:
  // Of rows by token, which meet so many columns. With 0, a copy would add to the peak of memory.
  virtual Operand operand_of(const Tensor& rows, const Wanted& layouts,
                             const c10::SymInt& cols) const = 0;
  // The pre-activations and the hidden values.
  virtual std::pair<Tensor, Operand> to_hidden(const Operand& input, const Factors& bias,
                                               bool keeps) const = 0;
  // An MLP's has the leading dimensions of `like`.
  virtual Tensor from_hidden(const Operand& hidden, const GemmArgs& last,
                             const Tensor& like) const = 0;

  // It may take from `grad` what no weight's gradient needs.
  virtual Gradients through_hidden(Operand& grad, const Tensor& pre_activations,
                                   const Request& wanted) const = 0;
  virtual Tensor to_input(Operand& grads, at::ScalarType dtype) const = 0;
  // x.T @ y, for each group.
  virtual Tensor sum_over_rows(const Operand& x, const Operand& y, at::ScalarType dtype) const = 0;
  virtual Factors first_gradients(const Operand& grads, const Operand& input,
                                  const Request& wanted) const = 0;
  virtual Factors bias_gradients(const Operand& grads, at::ScalarType dtype) const = 0;

  Tensor weight_gradient(const Operand& grad, const Operand& input, bool by_columns,
                         at::ScalarType dtype) const;

  // One vector of an MLP's two, if it has any, with so many zeros between them.
  OptionalTensor joined_bias(const Tensor& first, const Tensor& second,
                             const c10::SymInt& gap) const;
};

}  // namespace torch_ext::ops
