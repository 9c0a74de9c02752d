// Layers that share their input, as q, k and v do, with the norm before them and the work on their
// heads after them. Only the graphs that convert runs call it, and nothing stores those.
#pragma once

#include "ops/products/adapters.h"
#include "ops/quantize/precision.h"
#include "ops/quantize/quantize.h"
#include "ops/rows/heads.h"
#include "ops/rows/norm.h"

namespace torch_ext::ops {

inline constexpr size_t kMostProjections = 3;
using PerProjection = std::array<TensorOrNone, kMostProjections>;

// Where each layer's columns lie in the last dimension of a tensor that holds several.
struct Columns {
  c10::SmallVector<int64_t, kMostProjections> starts, widths;

  // Each starts on a multiple of `step`.
  void add(int64_t width, int64_t step = 1);
  size_t count() const { return widths.size(); }
  int64_t total() const { return starts.empty() ? 0 : starts.back() + widths.back(); }
  // One layer's view of such a tensor, as [batch, heads, length, size] if that size is not 0.
  Tensor part_of(const Tensor& joined, size_t index, int64_t head_size) const;
};

// The layers in one launch, and the pass over the heads. It gives all results side by side. With a
// norm of the heads, those are before it, and a second tensor has q and k after it.
struct JoinedProjections {
  static constexpr const char* kName = "_joined_projections";
  Tensor input;
  PerProjection weights, biases;
  Heads heads;
  Terms terms;
  // In FP8 it multiplies these, and `input` needs no values.
  TensorOrNone input_values, input_scales, weight_values, weight_scales;

  static auto without_terms(auto& x) {
    return std::tuple_cat(std::tie(x.input, x.weights[0], x.weights[1], x.weights[2], x.biases[0],
                                   x.biases[1], x.biases[2]),
                          Heads::fields(x.heads));
  }
  static auto fields(auto& x) {
    return std::tuple_cat(
        without_terms(x), Terms::fields(x.terms),
        std::tie(x.input_values, x.input_scales, x.weight_values, x.weight_scales));
  }

  size_t count() const;
  variable_list given_weights() const { return {weights.begin(), weights.begin() + count()}; }
  Columns columns() const;
  variable_list run() const;
  // Each layer's, as views of what run() gave.
  variable_list results_in(const variable_list& joined) const;
  // Layer `index` by itself, in differentiable operators, from the normalised input.
  Tensor layer(const Tensor& x, size_t index, const Adapter& adapter,
               Precision precision = Precision::Own) const;
  Tensor cut_into_heads(const Tensor& result, size_t index) const;
};

// From the gradients of the heads to those of the products, side by side without gaps. Then the
// [2, size] of the norms' weights, if that has a type.
struct HeadsBackward {
  static constexpr const char* kName = "_heads_backward";
  Tensor q_grad, k_grad;
  TensorOrNone v_grad, q_input, k_input;
  OptionalDtype weight_dtype;
  Heads heads;

  static auto fields(auto& x) {
    return std::tuple_cat(
        std::tie(x.q_grad, x.k_grad, x.v_grad, x.q_input, x.k_input, x.weight_dtype),
        Heads::fields(x.heads));
  }

  variable_list run() const;
};

// It gives each layer's result, and then the norm's second result, if it has one.
struct Projections {
  static constexpr const char* kName = "_projections";
  JoinedProjections layers;
  // The results may be views of one tensor. Otherwise there is no work on heads.
  bool joins = false;
  // Of the norm before the layers. There is none without an eps.
  TensorOrNone norm_weight, norm_bias;
  std::optional<double> eps;
  double offset = 0;
  bool centers = false;
  Second second;
  PerLayer adapters;
  // In FP8 there are no adapters, and several layers have whole blocks of outputs.
  Precision precision = Precision::Own;

  static auto fields(auto& x) {
    return std::tuple_cat(JoinedProjections::without_terms(x.layers),
                          std::tie(x.joins, x.norm_weight, x.norm_bias, x.eps, x.offset, x.centers,
                                   x.second.skips, x.second.copies),
                          adapter_fields(x.adapters), std::tie(x.precision));
  }

  // It rounds to the type of the products.
  Norm norm(at::ScalarType dtype) const;

  struct Forward {
    variable_list results;
    // What the layers read.
    Tensor input;
    // With a norm of the heads: all products before it.
    Tensor joined;
    // In FP8: the transposed input and weights, as far as they are kept.
    Quantized kept_input, kept_weights;
  };
  Adapters adapter_pass() const { return Adapters({adapters.data(), layers.count()}); }
  Forward forward(Adapters& adapted, bool weights_learn = false, bool passes_on = false) const;
  variable_list unfused() const;
  variable_list differentiate(const Projections& to) const;
};

// The two backward products of all layers in FP8, which quantise their gradients once.
class Fp8Gradients {
 public:
  // `parts` are the gradients of all layers, as one matrix or as one for each.
  Fp8Gradients(at::TensorList parts, bool for_weights, bool for_input);

  // Of the weights that gave `count` of the columns, from `first` on.
  Tensor of_weights(const Quantized& input, int64_t first, int64_t count,
                    at::ScalarType dtype) const;
  // It quantises the weights, unless they were kept.
  Tensor of_input(Quantized kept, at::TensorList weights, at::ScalarType dtype);

 private:
  Layouts layouts_;
};

}  // namespace torch_ext::ops
