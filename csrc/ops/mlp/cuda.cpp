// mlp on CUDA: describes the tensors to the kernels.
#include "kernels/blocks/mlp.h"
#include "ops/mlp/mlp.h"
#include "ops/products/gemm_cuda.h"

namespace torch_ext::ops {
namespace {

blocks::Hidden describe(const HiddenTensors& tensors, const Tensor& any) {
  const auto data = [](const Tensor& tensor) { return matrix_view(tensor).data; };
  return {tensors.activation, any.stride(0),         data(tensors.hidden),   data(tensors.up),
          data(tensors.gate), data(tensors.up_grad), data(tensors.gate_grad)};
}

void hidden_forward_cuda(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                         const HiddenTensors& tensors) {
  CudaContext context = context_for_products(input);
  blocks::hidden_forward(layer_problem(input, weight, bias, {}), describe(tensors, tensors.hidden),
                         forced_route(), context);
}

void hidden_backward_cuda(const Tensor& grad, const Tensor& down, const HiddenTensors& tensors) {
  CudaContext context = context_for_products(grad);
  blocks::hidden_backward(layer_problem(grad, down.t(), {}, {}), describe(tensors, tensors.up),
                          matrix_view(tensors.bias_grads), forced_route(), context);
}

bool chain_cuda(const Tensor& grads, const Tensor& up, const Tensor& gate, const Tensor& out) {
  CudaContext context = context_for_products(out);
  return blocks::run_chained(layer_problem(grads[0], up.t(), {}, out),
                             layer_problem(grads[1], gate.t(), {}, {}), forced_route(), context);
}

constexpr MlpKernels kMlpOnCuda{hidden_forward_cuda, hidden_backward_cuda, chain_cuda};

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  implement_mlp(library, c10::DispatchKey::CUDA, &kMlpOnCuda);
}

}  // namespace torch_ext::ops
