// The kernels beside the products of LoRA's adapters. Each serves all layers that share an input.
#pragma once

#include <span>

#include "kernels/core/context.h"
#include "kernels/lora/limits.h"

namespace torch_ext::lora {

// `to` gets scale * `from` at its top, from `first_col` on, and zeros all around.
struct Packing {
  MatrixView from, to;
  Coord from_size, to_size;
  // A multiple of kRankStep.
  int64_t first_col = 0;
  double scale = 1;
};

// Of each adapter's a and b.
void pack(std::span<const Packing> factors, const Context& context);

// The gradient of a layer's product, with what its adapter left in the forward pass. All have 16
// bits and aligned rows of whole vectors.
struct ThinLayer {
  // [rows, cols], [cols, padded rank] and [rows, padded rank].
  MatrixView grad, b, thin;
  int64_t cols;
  int rank;
  float scale;
  // grad @ b, with the padding, and scale * grad.T @ thin. Either may be absent.
  MatrixView thin_grad, b_grad;
};

// Both products, from one pass over each gradient. Nothing is empty.
void thin_gradients(std::span<const ThinLayer> layers, int64_t rows, Context& context);

}  // namespace torch_ext::lora
