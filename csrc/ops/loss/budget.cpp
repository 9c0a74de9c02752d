#include "ops/loss/budget.h"

#include <ATen/OpMathType.h>

#include <atomic>

namespace torch_ext::ops {
namespace {

std::atomic<int64_t> logit_bytes = int64_t{2} << 30;
// Where the epilogue is a pass, one part in so many of those bytes is for the sums that it reads.
constexpr int64_t kSumsShare = 64;
// For a frozen head: the logits and the input's fp32 gradient, and the least for the logits alone.
// A product's workspace and the spans' sums come on top.
constexpr int64_t kFrozenBytes = int64_t{420} << 20, kLeastFrozenBytes = int64_t{128} << 20;
constexpr int64_t kTileRows = 256;

int64_t limit_logits(int64_t bytes) {
  TORCH_CHECK(bytes > 0, "_limit_logits: expected a positive number of bytes, got ", bytes);
  return logit_bytes.exchange(bytes);
}

int64_t size_of_sums(const Loss& args) {
  return static_cast<int64_t>(c10::elementSize(at::toOpMathType(args.input.scalar_type())));
}

c10::SymInt padded_classes(const Loss& args) {
  return padded_to_lines(args.weight.sym_size(0), args.input.scalar_type()).max(1);
}

// How many rows fit, in whole tiles if there is one. Each is there in `copies` copies.
c10::SymInt most_rows(const Loss& args, c10::SymInt budget, int64_t copies) {
  const at::ScalarType dtype = args.input.scalar_type();
  int64_t bytes = copies * static_cast<int64_t>(c10::elementSize(dtype));
  if (!is_fused(args)) bytes += size_of_sums(args) * (2 + !!args.softcap + args.is_logprobs);
  c10::SymInt row = padded_classes(args) * bytes;
  if (is_fused(args) && !can(args.input.device(), Ability::Fuse, dtype)) {
    // A pass takes at least one span of each row.
    row += padded_classes(args).min(256) * int64_t{sizeof(float)};
    budget = budget - sums_bytes();
  }
  const c10::SymInt most = ((budget - 1) / row).max(1);
  return (most / kTileRows * kTileRows).max(most.min(kTileRows - 1));
}

// Equal chunks take the least memory, and whole tiles the least time.
c10::SymInt equal_chunks(const c10::SymInt& tokens, const c10::SymInt& most) {
  const c10::SymInt chunks = ((tokens + most - 1) / most).max(1);
  const c10::SymInt equal = (tokens + chunks - 1) / chunks;
  return ((equal + kTileRows - 1) / kTileRows * kTileRows).min(most).min(tokens);
}

// 1 if the logits of all tokens past `most` take no more room than the weight's fp32 sums, and
// else 0. The device's count runs on through both chunks only if the first has whole tiles.
c10::SymInt others_replace_sums(const Loss& args, const c10::SymInt& most) {
  if (args.input.scalar_type() != at::kBFloat16 || !has_same_bits_in_any_chunk(args)) return 0;
  const c10::SymInt room = args.weight.sym_size(1) * size_of_sums(args) / args.input.element_size();
  return (most + room + 1 - args.target.sym_numel()).min(most / kTileRows).max(0).min(1);
}

}  // namespace

bool is_fused(const Loss& args) {
  // The stored values would have to hold both the probability and the derivative of the tanh.
  const bool needs_two_values = args.softcap && args.label_smoothing > 0;
  return args.input.scalar_type() != at::kDouble && !needs_two_values &&
         can(args.input.device(), Ability::Run);
}

int64_t sums_bytes() { return logit_bytes / kSumsShare; }

bool has_same_bits_in_any_chunk(const Loss& args) {
  return is_fused(args) && can(args.input.device(), Ability::Fuse, args.input.scalar_type());
}

c10::SymInt piece_tokens_for(const Loss& args) {
  const c10::SymInt gradient = args.input.sym_numel() * size_of_sums(args);
  c10::SymInt budget = logit_bytes.load();
  if (args.is_logprobs || has_same_bits_in_any_chunk(args)) {
    budget = (kFrozenBytes - gradient).max(kLeastFrozenBytes).min(budget / 2 + 1);
  }
  // The backward pass may compute some again, beside those that were kept.
  const bool is_doubled = args.reduction == LossReduction::None && !args.is_logprobs &&
                          !has_same_bits_in_any_chunk(args);
  return equal_chunks(args.target.sym_numel(), most_rows(args, budget, is_doubled ? 2 : 1));
}

c10::SymInt chunk_tokens_for(const Loss& args, Learns learns) {
  const c10::SymInt tokens = args.target.sym_numel();
  c10::SymInt piece = piece_tokens_for(args);
  const bool keeps = learns[1] || learns[2], is_free = has_same_bits_in_any_chunk(args);
  if (is_free ? !keeps && learns[0] : !keeps || !args.is_logprobs) return piece;
  const c10::SymInt most = most_rows(args, logit_bytes.load(), 1);
  if (!keeps || args.reduction != LossReduction::None) return equal_chunks(tokens, most);
  // In fp16 the backward pass scales a copy of what was kept. Otherwise, small chunks for the
  // others leave more to keep, but each adds a pass over the weight's sums.
  const c10::SymInt over = (tokens - most).max(0);
  const c10::SymInt room = args.input.scalar_type() == at::kHalf
                               ? most / 2
                               : over.max(most / 8 * over.min(1)).min(most / 2);
  const c10::SymInt needs_room = learns[1] ? 1 - others_replace_sums(args, most) : 1;
  c10::SymInt kept = (most - needs_room * room).min(tokens);
  if (is_free) return kept;
  // Whole pieces, or all tokens.
  const c10::SymInt step = piece.max(1), has_others = (tokens - kept).min(1);
  return (kept - has_others * (kept % step)).max(piece);
}

bool sums_in_one_product(const Loss& args, int64_t kept) {
  return kept == most_rows(args, logit_bytes.load(), 1) && others_replace_sums(args, kept) == 1;
}

int64_t recomputed_tokens_for(const Loss& args, int64_t kept) {
  const int64_t most = most_rows(args, logit_bytes.load(), 1).expect_int();
  const int64_t room = std::max({most - kept, most / 8, int64_t{1}});
  return equal_chunks(args.target.numel() - kept, std::min(room, kept)).expect_int();
}

int64_t entropy_tokens_for(const Loss& args, int64_t kept) {
  // The log-probabilities, the probabilities, their product, the slope and the rounded result.
  constexpr int64_t kCopies = 5;
  const int64_t classes = padded_classes(args).expect_int();
  const int64_t room =
      std::max(logit_bytes - kept * classes * args.input.element_size(), logit_bytes / 8);
  return std::max<int64_t>(room / (classes * kCopies * size_of_sums(args)), 1);
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  library.def("_limit_logits(int bytes) -> int", TORCH_FN(limit_logits));
}

}  // namespace torch_ext::ops
