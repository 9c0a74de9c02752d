// The arguments of mlp, and the steps that a backend fuses.
#pragma once

#include "ops/blocks/block.h"
#include "ops/common/activation.h"
#include "ops/quantize/precision.h"

namespace torch_ext::ops {

struct MlpArgs {
  Tensor input;  // [..., H]
  Tensor up;     // [I, H]
  Tensor down;   // [N, I]
  OptionalTensor gate, up_bias, gate_bias, down_bias;
  Activation activation = Activation::Silu;
  OptionalTensor residual;
  bool in_fp8 = false;

  at::ScalarType result_dtype() const {
    const at::ScalarType dtype = input.scalar_type();
    return given(residual) ? c10::promoteTypes(dtype, residual->scalar_type()) : dtype;
  }

  template <class Visit>
  auto with_tensors(Visit visit) const {
    return visit(input, up, down, gate, up_bias, gate_bias, down_bias, residual);
  }
};

struct Mlp {
  using Args = MlpArgs;
  static constexpr const char* kName = "mlp";

  static Args pack(const Tensor& input, const Tensor& up, const Tensor& down,
                   const OptionalTensor& gate, const OptionalTensor& up_bias,
                   const OptionalTensor& gate_bias, const OptionalTensor& down_bias,
                   std::string_view activation, const OptionalTensor& residual,
                   PrecisionName precision) {
    return {input,     up,
            down,      gate,
            up_bias,   gate_bias,
            down_bias, parse_activation_of(kName, activation),
            residual,  names_fp8(kName, precision)};
  }

  static ResultSpec check(const Args& args);
  static Tensor call(const Args& args);
  static Tensor unfused(const Args& args);
  static Tensor differentiate(const Args& args, const Args& differentiated);
  static Args autocast(Args& args);
};

// The matrices between the layers, [tokens, I] each. Their rows are equally far apart, and start on
// cache lines. Those of the gate are undefined without one.
struct HiddenTensors {
  Activation activation;
  // Undefined if nothing reads it.
  Tensor hidden;
  // The pre-activations. That of `up` is undefined if nothing reads it.
  Tensor up, gate;
  Tensor up_grad, gate_grad;
  // [1 or 2, I], in that order; undefined if not wanted.
  Tensor bias_grads;
};

// They never see an empty hidden matrix.
struct MlpKernels {
  // Fills `hidden` and `up`, from input @ weight.T + bias and `gate`.
  void (*hidden_forward)(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                         const HiddenTensors& tensors);
  // Fills the gradients and `hidden`, from grad @ down and the pre-activations.
  void (*hidden_backward)(const Tensor& grad, const Tensor& down, const HiddenTensors& tensors);
  // out = grads[0] @ up + grads[1] @ gate in one product. Returns false if it cannot.
  bool (*chain)(const Tensor& grads, const Tensor& up, const Tensor& gate, const Tensor& out);
};

// Null for meta tensors.
void implement_mlp(torch::Library& library, c10::DispatchKey backend, const MlpKernels* kernels);

// Not in FP8. The result, and the pre-activations as [1 or 2, tokens, I padded], those of `up`
// first.
std::tuple<Tensor, Tensor> run_mlp_forward(const MlpArgs& args);

// The gradients of the pre-activations, like them; the hidden matrix, [tokens, I padded], if
// wanted; and the gradients of the biases, if they have a type.
std::tuple<Tensor, Tensor, Tensor> run_mlp_hidden_backward(const Tensor& grad, const Tensor& down,
                                                           const Tensor& pre_activations,
                                                           Activation activation, bool wants_hidden,
                                                           OptionalDtype bias_dtype);

// grads[0] @ up + grads[1] @ gate.
Tensor run_mlp_input_backward(const Tensor& grads, const Tensor& up, const Tensor& gate,
                              at::ScalarType dtype);

// With precision="fp8", of checked arguments. The gradients go to the tensors of `differentiated`,
// and with null, nothing is kept for a backward pass.
Tensor fp8_mlp(const MlpArgs& args, const MlpArgs* differentiated);

// The same in differentiable operators. Only the forward pass is rounded.
Tensor fp8_mlp_formula(const MlpArgs& args);

}  // namespace torch_ext::ops
