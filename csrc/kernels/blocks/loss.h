// The cross-entropy of a product's rows, and its gradient.
#pragma once

#include "kernels/epilogues/launcher.h"

namespace torch_ext::blocks {

inline constexpr int kNoRow = -1;

// Puts the tokens that are not ignored first, in their order. Each array has an element for each
// token, and kNoRow where there is nothing to say.
struct Compaction {
  int64_t tokens, classes;
  // A row of 32 or 64 bits. One that is neither a class nor ignored fails a device assertion.
  MatrixView target;
  int64_t ignore_index;
  // For each row its token and its class, and for each token its row.
  int *token_of, *class_of, *row_of;
  int* count;
};
void compact(const Compaction& job, const Context& context);

// Each vector has an element for each row of the product, and gets 0 where that has no class.
struct CrossEntropy {
  const int* classes;
  // Not both. 0 for none.
  float label_smoothing, softcap;
  // It multiplies the logits after their cap.
  float inverse_temperature;
  float* losses;
  // All or none. The last has 1 where the class is the first of the largest logits.
  float *entropies, *mean_logits, *is_top1;
  // The product's `out` times this and `gradient_unit`, a power of two, is the gradient of a row's
  // loss by its logits, but for the temperature. Both may be absent.
  float* row_factors;
  float gradient_unit;
};

// For operands of up to 32 bits, and no size of 0. The product's `out` is padded to lines.
void cross_entropy(epilogues::Product logits, const CrossEntropy& loss, Context& context);

// Row r of `to` is row index[r] of `from` times a factor, in fp32, or zeros for kNoRow. They are
// not empty.
struct ScaledRows {
  int64_t rows, cols;
  MatrixView from, to;
  // Each may be absent. The factors are a row of fp32, with an element for each row of `to`, or
  // else of `from`.
  const int* index;
  MatrixView factors;
  bool are_of_source;
};
void scale_rows(const ScaledRows& rows, const Context& context);

}  // namespace torch_ext::blocks
