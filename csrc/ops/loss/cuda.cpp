// The loss on CUDA: describes the tensors to the kernels.
#include "kernels/blocks/loss.h"
#include "ops/loss/chunk.h"
#include "ops/products/gemm_cuda.h"

namespace torch_ext::ops {
namespace {

static_assert(Labelled::kNoRow == blocks::kNoRow);

gemm::Limit limit_of(const Chunk& chunk, bool sums_rows) {
  using enum gemm::Limit::Side;
  if (!chunk.leaves_out_rows()) return {};
  return {chunk.labelled.count.const_data_ptr<int>(), static_cast<int>(chunk.begin),
          sums_rows ? Sum : Rows};
}

}  // namespace

void compact_cuda(const Loss& args, const Tensor& target, const Tensor& words) {
  const int64_t tokens = target.numel();
  int* first = words.mutable_data_ptr<int>();
  blocks::compact({tokens, args.weight.size(0), matrix_view(target), args.ignore_index, first,
                   first + tokens, first + 2 * tokens, first + 3 * tokens},
                  CudaContext(target));
}

void loss_chunk_cuda(const Chunk& chunk, const ChunkResults& results, int64_t sums_bytes) {
  const Loss& args = chunk.args;
  const Tensor input = chunk.input();
  const auto result = [&](LossResult row) {
    const Tensor& values = results.values;
    return row < values.size(0) ? values.mutable_data_ptr<float>() + row * values.stride(0)
                                : nullptr;
  };
  gemm::Problem logits = describe_segments({input, args.weight, args.bias}, results.logit_grads);
  logits.a.limit = limit_of(chunk, /*sums_rows=*/false);
  CudaContext context = context_for_products(input);
  blocks::cross_entropy({.problem = logits,
                         .forced = forced_route(),
                         .sums_bytes = sums_bytes,
                         .planned_rows = args.target.numel()},
                        {.classes = chunk.labelled.class_of.const_data_ptr<int>() + chunk.begin,
                         .label_smoothing = static_cast<float>(args.label_smoothing),
                         .softcap = static_cast<float>(args.softcap.value_or(0)),
                         .inverse_temperature = static_cast<float>(1 / args.temperature),
                         .losses = result(kLosses),
                         .entropies = result(kEntropies),
                         .mean_logits = result(kMeanLogits),
                         .is_top1 = result(kIsTop1),
                         .row_factors = static_cast<float*>(matrix_view(results.row_factors).data),
                         .gradient_unit = static_cast<float>(gradient_unit(input.scalar_type()))},
                        context);
}

void multiply_limited_cuda(const Chunk& chunk, const GemmArgs& product, const Tensor& out,
                           bool sums_rows) {
  GemmArgs args = product;
  if (const char* split = std::getenv("TX_SPLIT"); split && *split && !sums_rows)
    args.split_k = atoi(split);
  limited_gemm_cuda(args, out, limit_of(chunk, sums_rows));
}

void scale_rows_cuda(const ScaledRows& rows, const Tensor& out) {
  blocks::scale_rows({out.size(0), out.size(1), matrix_view(rows.x), matrix_view(out),
                      static_cast<const int*>(matrix_view(rows.index).data),
                      matrix_view(rows.factors), rows.are_of_source},
                     CudaContext(out));
}

}  // namespace torch_ext::ops
