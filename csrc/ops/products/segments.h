// A product whose operands lie in several tensors, on any device.
#pragma once

#include "ops/products/gemm_operator.h"

namespace torch_ext::ops {

// What adapters add to layers: inputs[n] @ weights[n].T for each, or no entries at all. A layer
// without an adapter has no columns here. Weights of zeros leave a layer's bits as they are.
struct Terms {
  variable_list inputs, weights;

  static auto fields(auto& x) { return std::tie(x.inputs, x.weights); }
  static constexpr const char* kSchema = "*, Tensor[] term_inputs, Tensor[] term_weights";

  explicit operator bool() const { return !inputs.empty(); }
  Terms of_layer(size_t n) const { return *this ? Terms{{inputs[n]}, {weights[n]}} : Terms{}; }
  // Makes sure that the kernels stay within what a caller passed.
  void check(const char* op, const Tensor& input, at::TensorList layers) const;
};

// out = the sum over k of inputs[k] @ weights[k * across + n].T, plus the bias. The results for
// each n lie side by side, and start on lines. What lies between them may be overwritten.
struct Segments {
  at::TensorList inputs, weights;
  OptionalTensor bias;
  // Only beside one input.
  Terms terms;

  int64_t across() const { return std::ssize(weights) / std::ssize(inputs); }
};

// Of checked arguments.
void multiply_segments(const Segments& segments, const Tensor& out);
void multiply_segments_cuda(const Segments& segments, const Tensor& out);

// The sum of grads[i] @ weights[i], which a compiler can trace.
Tensor sum_of_layers(const variable_list& grads, const variable_list& weights,
                     at::ScalarType dtype);

// One layer with its epilogue and any term. It gives the result, and then the pre-activation if it
// keeps that.
struct AdaptedLayer {
  static constexpr const char *kName = "_adapted_layer", *kCaller = "linear";
  Tensor input, weight;
  OptionalTensor residual, bias;
  OptionalDtype out_dtype;
  Activation activation = Activation::None;
  bool keeps = false;
  Terms terms;

  static auto fields(auto& x) {
    return std::tuple_cat(
        std::tie(x.input, x.weight, x.residual, x.bias, x.out_dtype, x.activation, x.keeps),
        Terms::fields(x.terms));
  }

  variable_list run() const;
};

// Of checked arguments. `results` are not empty.
void adapted_layer_cuda(const AdaptedLayer& args, const variable_list& results);

}  // namespace torch_ext::ops
