// The blocks on CUDA: describes the tensors to the kernels.
#include "ops/gemm/cuda.h"

#include "kernels/blocks/loss.h"
#include "kernels/blocks/mlp.h"
#include "ops/blocks/loss.h"
#include "ops/blocks/mlp.h"
#include "ops/gemm/planning.h"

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

void loss_chunk_cuda(const LossArgs& chunk, const ChunkResults& results) {
  if (!is_fused(chunk) || chunk.weight.numel() == 0) return composed_chunk(chunk, results);
  CudaContext context = context_for_products(chunk.input);
  blocks::cross_entropy(
      layer_problem(chunk.input, chunk.weight, chunk.bias, results.logit_grads),
      {.target = matrix_view(chunk.target),
       .ignore_index = chunk.ignore_index,
       .label_smoothing = static_cast<float>(chunk.label_smoothing),
       .softcap = static_cast<float>(chunk.softcap.value_or(0)),
       .losses = results.losses.mutable_data_ptr<float>(),
       .row_factors = static_cast<float*>(matrix_view(results.row_factors).data),
       .gradient_unit = static_cast<float>(gradient_unit(chunk.input.scalar_type()))},
      forced_route(), context);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  implement_mlp(library, c10::DispatchKey::CUDA, &kMlpOnCuda);
  implement_loss(library, c10::DispatchKey::CUDA, loss_chunk_cuda);
}

}  // namespace torch_ext::ops
