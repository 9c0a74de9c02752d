// Rotary position embedding of the rows of a batch of matrices, which is not empty.
#pragma once

#include "kernels/core/context.h"

namespace torch_ext::rows {

// The matrices may have any floating types and strides.
struct Rotary {
  Coord size;
  // The tables have so many columns, and the input's others are copied.
  int64_t rotated;
  MatrixView input, cos, sin, result;
  bool interleaved;
  // Applies the transposed map, which gives the input's gradient.
  bool transposed;
};

void rotary(const Rotary& job, const Context& context);

}  // namespace torch_ext::rows
