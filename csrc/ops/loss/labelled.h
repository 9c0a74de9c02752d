// The tokens that are not ignored, as the first rows of the loss's matrices.
#pragma once

#include "ops/loss/loss.h"

namespace torch_ext::ops {

struct Labelled {
  static constexpr int64_t kNoRow = -1;
  // All of int32. For each row its token and its class, and for each token its row, or kNoRow.
  Tensor token_of, class_of, row_of;
  // Without dimensions.
  Tensor count;

  // It checks the targets: on the CPU by an error, and on CUDA by a device assertion.
  explicit Labelled(const Loss& args);

  // The count on the CPU. Elsewhere the host does not know that, and there is a row for each token.
  int64_t rows() const { return token_of.size(0); }
};

// Row r of `out` is row index[r] of `x` times a factor, or zeros for kNoRow.
struct ScaledRows {
  Tensor x;
  // Each may be undefined. There is a factor for each row of `out`, or else of `x`.
  Tensor index, factors;
  bool are_of_source = false;

  Tensor into(const Tensor& out) const;
  Tensor as_new() const;
};

// `words` has room for the three arrays and the count, in that order.
void compact_cuda(const Loss& args, const Tensor& target, const Tensor& words);
void scale_rows_cuda(const ScaledRows& rows, const Tensor& out);

}  // namespace torch_ext::ops
