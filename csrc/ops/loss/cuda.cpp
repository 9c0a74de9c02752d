// The loss on CUDA: describes the tensors to the kernels.
#include "kernels/blocks/loss.h"
#include "ops/loss/loss.h"
#include "ops/products/gemm_cuda.h"

namespace torch_ext::ops {

void loss_chunk_cuda(const Loss& chunk, const ChunkResults& results, int64_t sums_bytes) {
  CudaContext context = context_for_products(chunk.input);
  blocks::cross_entropy(
      {.problem = describe_segments({chunk.input, chunk.weight, chunk.bias}, results.logit_grads),
       .forced = forced_route(),
       .sums_bytes = sums_bytes},
      {.target = matrix_view(chunk.target),
       .ignore_index = chunk.ignore_index,
       .label_smoothing = static_cast<float>(chunk.label_smoothing),
       .softcap = static_cast<float>(chunk.softcap.value_or(0)),
       .losses = results.losses.mutable_data_ptr<float>(),
       .row_factors = static_cast<float*>(matrix_view(results.row_factors).data),
       .gradient_unit = static_cast<float>(gradient_unit(chunk.input.scalar_type()))},
      context);
}

void scale_rows_cuda(const Tensor& x, const Tensor& factors, const Tensor& out) {
  blocks::scale_rows({x.size(0), x.size(1), matrix_view(x), matrix_view(factors), matrix_view(out)},
                     CudaContext(x));
}

}  // namespace torch_ext::ops
