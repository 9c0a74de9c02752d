// A chunk of the loss, by our kernels or by gemm and ATen's, and how much memory it may take.
#include <ATen/OpMathType.h>
#include <ATen/ops/_assert_async.h>

#include <atomic>

#include "ops/loss/loss.h"
#include "ops/products/gemm_operator.h"

namespace torch_ext::ops {
namespace {

std::atomic<int64_t> logit_bytes = int64_t{2} << 30;
// Where the epilogue is a pass, one part in so many of those bytes is for the sums that it reads.
constexpr int64_t kSumsShare = 64;

int64_t limit_logits(int64_t bytes) {
  TORCH_CHECK(bytes > 0, "_limit_logits: expected a positive number of bytes, got ", bytes);
  return logit_bytes.exchange(bytes);
}

void composed_chunk(const Loss& chunk, const ChunkResults& results) {
  const auto& [losses, logit_grads, row_factors] = results;
  const int64_t classes = chunk.weight.size(0);
  const Tensor target = chunk.target.to(at::kLong);
  const Tensor is_ignored = target.eq(chunk.ignore_index);
  if (row_factors.defined()) row_factors.copy_(is_ignored.logical_not());
  if (classes == 0) {
    losses.zero_();
    return;
  }
  Tensor x = run_gemm({.a = chunk.input,
                       .b = chunk.weight.t(),
                       .bias = chunk.bias,
                       .out_dtype = losses.scalar_type()});
  Tensor slope;
  if (chunk.softcap) {
    x.div_(*chunk.softcap).tanh_();
    if (logit_grads.defined()) slope = x.square().neg_().add_(1);
    x.mul_(*chunk.softcap);
  }
  x = x.log_softmax(1);
  const double smoothing = chunk.label_smoothing;
  const Tensor index = target.clamp(0, classes - 1).unsqueeze(1);
  const Tensor own = x.gather(1, index);
  Tensor loss = own.squeeze(1).mul(smoothing - 1);
  if (smoothing > 0) loss.sub_(x.mean(1), smoothing);
  losses.copy_(loss.masked_fill_(is_ignored, 0));
  if (!logit_grads.defined()) return;
  x.exp_().scatter_(1, index, own.expm1().add_(smoothing));
  if (smoothing > 0) x.sub_(smoothing / static_cast<double>(classes));
  if (slope.defined()) x.mul_(slope);
  if (const double unit = gradient_unit(logit_grads.scalar_type()); unit != 1) x.div_(unit);
  logit_grads.copy_(x);
}

}  // namespace

bool is_fused(const Loss& args) {
  // The stored values would have to hold both the probability and the derivative of the tanh.
  const bool needs_two_values = args.softcap && args.label_smoothing > 0;
  return args.input.scalar_type() != at::kDouble && !needs_two_values &&
         can(args.input.device(), Ability::Run);
}

c10::SymInt chunk_tokens_for(const Loss& args) {
  const at::ScalarType dtype = args.input.scalar_type();
  auto bytes = static_cast<int64_t>(c10::elementSize(dtype));
  // The backward pass may compute earlier chunks again, beside the one that was kept. Whether it
  // will must not change the bits.
  if (args.reduction == LossReduction::None) bytes *= 2;
  if (!is_fused(args)) {
    const auto wide = static_cast<int64_t>(c10::elementSize(at::toOpMathType(dtype)));
    bytes += wide * (args.softcap ? 3 : 2);
  }
  const c10::SymInt cols = padded_to_lines(args.weight.sym_size(0), dtype).max(1);
  c10::SymInt row = cols * bytes;
  int64_t budget = logit_bytes;
  if (is_fused(args) && !can(args.input.device(), Ability::Fuse, dtype)) {
    // A pass takes at least one span of each row.
    row += cols.min(256) * int64_t{sizeof(float)};
    budget -= budget / kSumsShare;
  }
  const c10::SymInt most = (c10::SymInt(budget - 1) / row).max(1);
  const c10::SymInt tokens = args.target.sym_numel();
  // Equal chunks take the least memory, and whole tiles the least time.
  constexpr int64_t kTileRows = 256;
  const c10::SymInt chunks = ((tokens + most - 1) / most).max(1);
  const c10::SymInt equal = (tokens + chunks - 1) / chunks;
  return ((equal + kTileRows - 1) / kTileRows * kTileRows).min(most).min(tokens);
}

void check_classes(const Loss& args) {
  const int64_t classes = args.weight.size(0);
  const Tensor target = args.target.flatten().to(at::kLong);
  const Tensor is_bad =
      target.lt(0).logical_or_(target.ge(classes)).logical_and_(target.ne(args.ignore_index));
  if (target.is_cuda()) {
    at::_assert_async(is_bad.any().logical_not_(), "torch_ext: a target is outside the vocabulary");
  } else if (is_bad.any().item<bool>()) {
    const auto position = is_bad.nonzero()[0].item<int64_t>();
    TORCH_CHECK(false, Loss::kName, ": expected each target to be from 0 to ", classes - 1,
                " or ignore_index, ", args.ignore_index, ", got ", target[position].item<int64_t>(),
                " at position ", position);
  }
}

void run_chunk(const Loss& chunk, const ChunkResults& results) {
  if constexpr (kHasCuda) {
    if (is_fused(chunk) && chunk.weight.numel() > 0) {
      return loss_chunk_cuda(chunk, results, logit_bytes / kSumsShare);
    }
  }
  composed_chunk(chunk, results);
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  library.def("_limit_logits(int bytes) -> int", TORCH_FN(limit_logits));
}

}  // namespace torch_ext::ops
