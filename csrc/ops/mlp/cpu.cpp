// The steps of mlp on the CPU: gemm, and ATen's pointwise operators.
#include <ATen/OpMathType.h>

#include "ops/mlp/mlp.h"
#include "ops/products/gemm_operator.h"

namespace torch_ext::ops {
namespace {

void hidden_forward_cpu(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                        const HiddenTensors& tensors) {
  const Tensor& up = tensors.up.defined() ? tensors.up : tensors.hidden;
  run_gemm_into({.a = input, .b = weight.t(), .bias = bias}, up);
  tensors.hidden.copy_(hidden_of(tensors.activation, up, tensors.gate));
}

void hidden_backward_cpu(const Tensor& grad, const Tensor& down, const HiddenTensors& tensors) {
  const auto& [activation, hidden, up, gate, up_grad, gate_grad, bias_grads] = tensors;
  const at::ScalarType compute = at::toOpMathType(grad.scalar_type());
  const auto store = [&](int64_t index, const Tensor& to, const Tensor& values) {
    to.copy_(values);
    if (tensors.bias_grads.defined()) tensors.bias_grads[index].copy_(values.sum(0));
  };
  const Tensor hidden_grad = run_gemm({.a = grad, .b = down}).to(compute);
  if (gate.defined()) {
    store(0, up_grad, hidden_grad.mul(activate_rounded(activation, gate)));
    store(1, gate_grad, activate_backward(activation, hidden_grad.mul(up), gate.to(compute)));
  } else {
    store(0, up_grad, activate_backward(activation, hidden_grad, up.to(compute)));
  }
  if (hidden.defined()) hidden.copy_(hidden_of(activation, up, gate));
}

constexpr MlpKernels kMlpOnCpu{hidden_forward_cpu, hidden_backward_cpu,
                               [](const auto&... /*tensors*/) { return false; }};

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  implement_mlp(library, c10::DispatchKey::CPU, &kMlpOnCpu);
}

}  // namespace torch_ext::ops
