// Quantisation to e4m3. A kernel reads its inputs once, and writes each matrix that it makes of
// them in the layouts that the products need.
#pragma once

#include "kernels/blocks/gating.h"
#include "kernels/core/context.h"
#include "kernels/fp8/recipe.h"
#include "kernels/gemm/math.h"
#include "kernels/rows/norm.h"

namespace torch_ext::fp8 {

using gemm::kScaleBlock;

// An operand of a product, as gemm::Operand indexes it. Its rows are padded to whole blocks, and
// the padding is written too. The scales of neighbouring rows are neighbours.
struct Quantized {
  // Absent if it is not wanted.
  MatrixView values;
  // If they share, each row has that of its block, unless it is faint beside it.
  gemm::Scales scales;
};

struct Target {
  // The matrix, and its transpose.
  Quantized plain, transposed;
  // Absent, or beside `transposed` the fp32 column sums of each block of rows.
  MatrixView sums;
};

// The rows of every matrix are less than 4 GiB apart.

// Of a batch of matrices, along `inner`. With an index, row i is the input's index[i], or zeros if
// it has no such row.
void quantize(const MatrixView& input, const Coord& size, const int32_t* index, int64_t input_rows,
              const Target& target, const Context& context);

// Of a norm's result in `dtype`, of 16 bits, from the statistics that the norm's kernel has left.
// The input has that type or fp32, in aligned rows of whole chunks.
void quantize_normalised(const rows::NormForward& norm, DType dtype, const Target& target,
                         const Context& context);

// The pointwise step of an MLP, on matrices of 16 bits whose rows are aligned and hold whole
// blocks.
struct Hidden {
  Coord size;
  blocks::Gating gating;
  // The pre-activations. `gate` may be absent.
  MatrixView up, gate;
  // Null, or a factor for each row of the hidden values.
  const float* scores;
  Target hidden;
};

void quantize_hidden(const Hidden& hidden, const Context& context);

// `grad` is that of the hidden values. Beside scores, `dots` gets a part of each one's gradient for
// each block of columns.
void quantize_hidden_backward(const Hidden& hidden, const MatrixView& grad, const Target& up_grad,
                              const Target& gate_grad, float* dots, const Context& context);

}  // namespace torch_ext::fp8
