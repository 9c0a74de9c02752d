// A chunk of the loss, by our kernels or by gemm and ATen's.
#include "ops/loss/chunk.h"

#include <ATen/OpMathType.h>

#include "ops/loss/budget.h"

namespace torch_ext::ops {
namespace {

// Below it a probability is 0 in any type, and -inf would make the product NaN.
constexpr double kLeastLogProbability = -1e4;

// After their cap and their temperature.
struct Logits {
  Tensor values;
  // Of the tanh.
  Tensor slope;

  Logits(const Chunk& chunk, bool wants_slope) {
    const Loss& args = chunk.args;
    values = run_gemm({.a = chunk.input(),
                       .b = args.weight.t(),
                       .bias = args.bias,
                       .out_dtype = at::toOpMathType(args.input.scalar_type())});
    if (args.softcap) {
      values.div_(*args.softcap).tanh_();
      if (wants_slope) slope = values.square().neg_().add_(1);
      values.mul_(*args.softcap);
    }
    if (args.temperature != 1) values.div_(args.temperature);
  }
};

// [rows, 1]. A row without a class has 0.
Tensor classes_of(const Chunk& chunk) {
  return chunk.of(chunk.labelled.class_of).clamp_min(0).to(at::kLong).unsqueeze(1);
}

void composed_chunk(const Chunk& chunk, const ChunkResults& results) {
  const auto& [values, logit_grads, row_factors] = results;
  const int64_t classes = chunk.args.weight.size(0);
  const Tensor is_ignored = chunk.of(chunk.labelled.class_of).lt(0);
  if (row_factors.defined()) row_factors.copy_(is_ignored.logical_not());
  if (classes == 0) {
    values.zero_();
    return;
  }
  auto [x, slope] = Logits(chunk, logit_grads.defined());
  const Tensor index = classes_of(chunk);
  const bool has_statistics = values.size(0) == kLossResults;
  if (has_statistics) {
    values[kIsTop1].copy_(x.argmax(1).eq(index.squeeze(1)));
    values[kMeanLogits].copy_(x.mean(1));
  }
  x = x.log_softmax(1);
  if (has_statistics) {
    values[kEntropies].copy_(x.clamp_min(kLeastLogProbability).mul_(x.exp()).sum(1).neg_());
  }
  const double smoothing = chunk.args.label_smoothing;
  const Tensor own = x.gather(1, index);
  values[kLosses].copy_(own.squeeze(1)).mul_(smoothing - 1);
  if (smoothing > 0) values[kLosses].sub_(x.mean(1), smoothing);
  values.masked_fill_(is_ignored, 0);
  if (!logit_grads.defined()) return;
  x.exp_().scatter_(1, index, own.expm1().add_(smoothing));
  if (smoothing > 0) x.sub_(smoothing / static_cast<double>(classes));
  if (slope.defined()) x.mul_(slope);
  if (const double unit = gradient_unit(logit_grads.scalar_type()); unit != 1) x.div_(unit);
  logit_grads.copy_(x);
}

void run_piece(const Chunk& piece, const ChunkResults& results) {
  if constexpr (kHasCuda) {
    if (is_fused(piece.args) && piece.args.weight.numel() > 0) {
      return loss_chunk_cuda(piece, results, sums_bytes());
    }
  }
  composed_chunk(piece, results);
}

}  // namespace

Tensor Chunk::input(const Tensor& factors) const {
  return ScaledRows{args.input, of(labelled.token_of), factors}.as_new();
}

void Chunk::run(const ChunkResults& results) const {
  const int64_t step =
      has_same_bits_in_any_chunk(args) ? rows() : piece_tokens_for(args).expect_int();
  for (int64_t first = 0; first < rows(); first += step) {
    const auto cut = [&](const Tensor& x, int64_t dim) {
      return x.defined() && step < rows() ? x.slice(dim, first, first + step) : x;
    };
    run_piece({args, labelled, begin + first, std::min(begin + first + step, end)},
              {cut(results.values, 1), cut(results.logit_grads, 0), cut(results.row_factors, 0)});
  }
}

// A logit's gradient is p - 1 for its loss if it is the target's, and else p. For the entropy H it
// is -p * (log p + H).
Tensor Chunk::logit_gradients(const Tensor& of_losses, const Tensor& of_entropies) const {
  auto [x, slope] = Logits(*this, /*wants_slope=*/true);
  x = x.log_softmax(1).clamp_min_(kLeastLogProbability);
  const Tensor index = classes_of(*this), upstream = of_losses.unsqueeze(1);
  const Tensor own = x.gather(1, index).expm1_().mul_(upstream);
  const Tensor probabilities = x.exp();
  x.sub_(x.mul(probabilities).sum(1, true)).mul_(of_entropies.neg().unsqueeze(1));
  const Tensor of_target = x.gather(1, index).mul_(probabilities.gather(1, index)).add_(own);
  x.add_(upstream).mul_(probabilities).scatter_(1, index, of_target);
  if (slope.defined()) x.mul_(slope);
  return x.div_(args.temperature).to(args.input.scalar_type());
}

// A narrow head has faster kernels than the one that can.
bool Chunk::leaves_out_rows() const {
  constexpr int64_t kLeastSide = 64;
  const int64_t classes = args.weight.size(0), hidden = args.weight.size(1);
  return is_fused(args) && std::min(classes, hidden) >= kLeastSide && rows() > 0 &&
         hidden * args.input.element_size() % kVectorBytes == 0 &&
         can(args.input.device(), Ability::Fuse, args.input.scalar_type());
}

void Chunk::multiply_rows(const GemmArgs& product, const Tensor& out) const {
  if constexpr (kHasCuda) {
    if (leaves_out_rows()) return multiply_rows_cuda(*this, product, out);
  }
  run_gemm_into(product, out);
}

void Chunk::sum_over_rows(const GemmArgs& product, const Tensor& out, const Terms& next) const {
  if constexpr (kHasCuda) {
    if (next || leaves_out_rows()) return sum_over_rows_cuda(*this, product, out, next);
  }
  run_gemm_into(product, out);
}

std::vector<Chunk> chunks_from(const Loss& args, const Labelled& labelled, int64_t first,
                               int64_t size) {
  std::vector<Chunk> chunks;
  const int64_t rows = labelled.rows();
  // Those past the CPU's count are empty, and still start the sums.
  for (; first < args.target.numel(); first += size) {
    chunks.push_back({args, labelled, std::min(first, rows), std::min(first + size, rows)});
  }
  return chunks;
}

}  // namespace torch_ext::ops
