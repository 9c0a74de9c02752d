// Some of the labelled rows, whose logits are in memory at one time.
#pragma once

#include "ops/loss/labelled.h"
#include "ops/products/segments.h"

namespace torch_ext::ops {

// A row of a call's results, which have a column for each labelled row.
enum LossResult : uint8_t { kLosses, kEntropies, kIsTop1, kMeanLogits, kLossResults };

// The gradient of a row's loss by its logits is gradient_unit * row_factors * logit_grads over the
// temperature, which leaves a kernel free not to normalise.
struct ChunkResults {
  // [1, rows], or [kLossResults, rows] with the statistics.
  Tensor values;
  // [rows, V] in the operands' type, on cache lines, and [rows]. Both may be undefined.
  Tensor logit_grads, row_factors;
};

// Lifts small probabilities into the range of fp16.
inline double gradient_unit(at::ScalarType dtype) { return dtype == at::kHalf ? 0x1p-14 : 1; }

struct Chunk {
  // Its input is a matrix.
  const Loss& args;
  const Labelled& labelled;
  int64_t begin, end;

  int64_t rows() const { return end - begin; }
  // Of what has an element for each labelled row, along that dimension.
  Tensor of(const Tensor& all, int64_t dim = 0) const { return all.slice(dim, begin, end); }
  // Its tokens' rows, times their factors if there are any. Past the count they are zeros.
  Tensor input(const Tensor& factors = {}) const;

  void run(const ChunkResults& results) const;

  // The gradient of the logits, for upstream gradients of each row's loss and of its entropy.
  Tensor logit_gradients(const Tensor& of_losses, const Tensor& of_entropies) const;

  // Whether the products leave out the rows past the count, which then hold anything.
  bool leaves_out_rows() const;
  // For a product whose `a` is the logit gradients.
  void multiply_rows(const GemmArgs& product, const Tensor& out) const;
  // For one whose `a` is their transpose. If rows are left out, an empty chunk other than the first
  // writes nothing. On Hopper, `next` may have the operands of the chunk after it.
  void sum_over_rows(const GemmArgs& product, const Tensor& out, const Terms& next = {}) const;
};

// Of `size` rows from `first` on, and a shorter one at the end.
std::vector<Chunk> chunks_from(const Loss& args, const Labelled& labelled, int64_t first,
                               int64_t size);

// A pass may take so many bytes of fp32 logits beside the chunk's.
void loss_chunk_cuda(const Chunk& chunk, const ChunkResults& results, int64_t sums_bytes);
void multiply_rows_cuda(const Chunk& chunk, const GemmArgs& product, const Tensor& out);
void sum_over_rows_cuda(const Chunk& chunk, const GemmArgs& product, const Tensor& out,
                        const Terms& next);

}  // namespace torch_ext::ops
