// The loss on CUDA: describes the tensors to the kernels.
#include "kernels/blocks/loss.h"
#include "ops/loss/chunk.h"
#include "ops/products/gemm_cuda.h"

namespace torch_ext::ops {
namespace {

static_assert(Labelled::kNoRow == blocks::kNoRow);

gemm::Limit limit_of(const Chunk& chunk, gemm::Limit::Side side = gemm::Limit::Side::Rows) {
  if (!chunk.leaves_out_rows()) return {};
  return {chunk.labelled.count.const_data_ptr<int>(), static_cast<int>(chunk.begin), side};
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
  logits.a.limit = limit_of(chunk);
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

// The result has about as many tiles as the GPU has SMs, so leaving some out would gain nothing.
// Instead there are plans for fewer rows, and the count picks one. Each of the others costs a few
// microseconds, which only a long product has to spare.
void multiply_rows_cuda(const Chunk& chunk, const GemmArgs& product, const Tensor& out) {
  constexpr int64_t kLongProduct = int64_t{1} << 36, kTileRows = 256;
  const bool is_long = product.a.numel() * out.size(1) >= kLongProduct;
  gemm::Limit limit = limit_of(chunk);
  for (const int64_t eighths : {3, 5}) {
    const int64_t rows = round_up(chunk.rows() * eighths / 8, kTileRows);
    if (!is_long || rows >= chunk.rows() || rows < limit.least) continue;
    limit.most = static_cast<int>(rows);
    limited_gemm_cuda({.a = product.a.narrow(0, 0, rows), .b = product.b}, out.narrow(0, 0, rows),
                      limit);
    limit.least = limit.most + 1;
  }
  limit.most = std::numeric_limits<int>::max();
  limited_gemm_cuda(product, out, limit);
}

void sum_over_rows_cuda(const Chunk& chunk, const GemmArgs& product, const Tensor& out,
                        const Terms& next) {
  gemm::Limit limit = limit_of(chunk, gemm::Limit::Side::Sum);
  if (chunk.begin > 0) limit.least = 1;
  if (!next) return limited_gemm_cuda(product, out, limit);
  gemm::Problem problem =
      describe_segments({{product.a, next.inputs[0]}, {product.b.t(), next.weights[0]}}, out);
  problem.a.limit = limit;
  problem.output.alpha = to_scale(product.scaling.alpha);
  CudaContext context = context_for_products(out);
  gemm::run(problem, {.forced = forced_route()}, context);
}

void scale_rows_cuda(const ScaledRows& rows, const Tensor& out) {
  blocks::scale_rows({out.size(0), out.size(1), matrix_view(rows.x), matrix_view(out),
                      static_cast<const int*>(matrix_view(rows.index).data),
                      matrix_view(rows.factors), rows.are_of_source},
                     CudaContext(out));
}

}  // namespace torch_ext::ops
