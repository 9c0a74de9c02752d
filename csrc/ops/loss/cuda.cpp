// The loss on CUDA: describes the tensors to the kernels.
#include "kernels/blocks/loss.h"
#include "ops/loss/loss.h"
#include "ops/products/gemm_cuda.h"

namespace torch_ext::ops {

namespace {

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
  implement_loss(library, c10::DispatchKey::CUDA, loss_chunk_cuda);
}

}  // namespace torch_ext::ops
