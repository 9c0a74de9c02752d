// How many tokens to take at a time, so that their logits stay within the bound.
#pragma once

#include "ops/loss/loss.h"

namespace torch_ext::ops {

// Whether our kernels serve the call. Otherwise ATen's do, and each logit takes more memory.
bool is_fused(const Loss& args);

// Only the fused kernel can be told to plan for all tokens. Elsewhere a row's bits may depend on
// the rows beside it, so the logits are computed in the same pieces whichever tensors learn.
bool has_same_bits_in_any_chunk(const Loss& args);

// Also the chunk of a frozen head.
c10::SymInt piece_tokens_for(const Loss& args);

// In the forward pass. The first so many are kept if the weight or the bias gets a gradient.
c10::SymInt chunk_tokens_for(const Loss& args, Learns wanted);

// In a backward pass that computes the others again, beside those that were kept: whether they are
// one chunk, in the place of the weight's fp32 sums, and else how many a chunk has.
bool sums_in_one_product(const Loss& args, int64_t kept);
int64_t recomputed_tokens_for(const Loss& args, int64_t kept);

// In a backward pass with a gradient of the entropy.
int64_t entropy_tokens_for(const Loss& args, int64_t kept);

// What a pass may take for fp32 logits.
int64_t sums_bytes();

}  // namespace torch_ext::ops
