// Rotary position embedding of the rows of a few batches of matrices, in one launch. A row may be
// normalised first, as the heads of queries and keys are.
#pragma once

#include <span>

#include "kernels/core/context.h"
#include "kernels/rows/limits.h"

namespace torch_ext::rows {

inline constexpr int kMaxRotatedParts = 3;

// Not empty. The matrices may have any floating types and strides, and the result may be the input.
struct RotatedPart {
  Coord size;
  // The tables have so many columns, and the input's others are copied.
  int64_t rotated;
  MatrixView input, cos, sin, result;
  // Of an RMSNorm before the rotation. The parts that have one come first, and are equally wide.
  MatrixView weight;
  // For that norm's gradient: what it was given.
  MatrixView norm_input;
};

struct Rotary {
  std::span<const RotatedPart> parts;
  bool interleaved;
  // Gives the gradient of the input, from that of the result.
  bool transposed;
  double eps = 0, offset = 0;
  // With that: the gradients of the weights, side by side. It may be absent.
  MatrixView weight_grads;
};

void rotary(const Rotary& job, Context& context);

}  // namespace torch_ext::rows
