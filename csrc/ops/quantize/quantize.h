// The private operators that quantise.
#pragma once

#include "kernels/gemm/math.h"
#include "ops/common/arguments.h"
#include "ops/common/gating.h"
#include "ops/rows/norm.h"

namespace torch_ext::ops {

using gemm::kScaleBlock;

inline c10::SymInt count_blocks(const c10::SymInt& size) {
  return (size + kScaleBlock - 1) / kScaleBlock;
}

// Repeats a scale along one of the last two dimensions, if it stands for blocks there.
Tensor spread_over_blocks(const Tensor& scale, int64_t dim, const c10::SymInt& size);

// In fp32.
Tensor dequantize(const Tensor& values, const Tensor& scale);

// What shares a scale: 128 values of one row, or of 128 rows. None leaves a layout out. Shared is
// like Block, but a row that is faint beside its block gets a scale of its own. All scales and
// values of such a block have the opposite sign, so that a product need not compare them.
enum class Grain : uint8_t { None, Row, Block, Shared };

template <>
struct Field<Grain> {
  using Flat = int64_t;

  static Grain parse(const char* /*op*/, Flat number) {
    TORCH_CHECK(0 <= number && number <= 3, "_quantize: expected a grain from 0 to 3, got ",
                number);
    return static_cast<Grain>(number);
  }
  static Flat flatten(Grain grain) { return static_cast<Flat>(grain); }
};

// The recipe, which docs/accuracy.md gives reasons for. A layer's input and its result's gradient
// have Grain::Row but for this.
inline constexpr Grain kWeightGrain = Grain::Block;
inline constexpr Grain kTransposedInputGrain = Grain::Shared;

inline Grain only_if(bool is_wanted, Grain grain) { return is_wanted ? grain : Grain::None; }

// An operand in e4m3.
struct Quantized {
  Tensor values;  // [..., rows, K], with K padded to blocks
  Tensor scales;  // [..., blocks of K, rows or blocks of them]
  // A reader needs it only if it is Shared, and then only for its speed.
  Grain grain = Grain::None;

  explicit operator bool() const { return values.defined(); }

  // In fp32, without the padding.
  Tensor dequantized(const c10::SymInt& k) const {
    return dequantize(values, scales.mT()).narrow_symint(-1, 0, k);
  }
};

struct Wanted {
  Grain plain = Grain::None;
  Grain transposed = Grain::None;
  // Only beside `transposed`.
  bool sums = false;
};

// Of one matrix. Those that were not wanted are undefined.
struct Layouts {
  Quantized plain, transposed;
  // The column sums of each block of rows, in fp32.
  Tensor sums;
};

// Of the rows of `x` at `index`, if that is defined, with zeros for -1.
Layouts quantize(const Tensor& x, const Wanted& wanted, const Tensor& index = {});

// Of up to three matrices that are joined along `dim`, -2 or -1. Several have whole blocks there.
Layouts quantize_joined(at::TensorList parts, int64_t dim, const Wanted& wanted);

// Those that a forward pass makes of a weight of `shape`. It adds the one for the input's gradient
// where keeping that takes at most an eighth of what the layer's input and result do in 16 bits.
// The copy thus lives no longer than the activations, and is bounded as they are, also under FSDP.
Wanted weight_layouts(c10::SymIntArrayRef shape, const Quantized& input, bool passes_on);

// Of a norm's result, which never reaches memory in its own type. The outputs are the norm's, with
// its autograd, but the first has only the shape and the type.
struct QuantizedNorm {
  variable_list outputs;
  Layouts layouts;
};

QuantizedNorm quantize_norm(const Norm& norm, const Wanted& wanted);

// The pointwise step of an MLP whose inner width is whole blocks.
struct HiddenStep {
  // The gate's half first, if there is one.
  Tensor pre_activations;
  bool is_gated;
  Gating gating;
  // Undefined, or an fp32 factor for each row of the hidden values. Only beside a gate.
  TensorOrNone scores;
};

Quantized quantize_hidden(const HiddenStep& step);

struct HiddenGradients {
  Layouts pre_activation_grads;
  // The hidden values again, transposed.
  Layouts hidden;
  // Beside scores, a part of their gradient for each block of columns.
  Tensor score_grads;
};

HiddenGradients quantize_hidden_backward(const HiddenStep& step, const Tensor& grad,
                                         const Wanted& wanted, Grain of_hidden);

// What quantising leaves of x, in fp32 and in differentiable operators. Gradients pass straight
// through.
Tensor rounded_to_fp8(const Tensor& x, Grain grain);

// For a matrix of `like`'s batch.
Layouts empty_layouts(const Tensor& like, const c10::SymInt& rows, const c10::SymInt& cols,
                      const Wanted& wanted);

// These never see empty results, and write those that are defined. Each for CUDA returns false,
// having done nothing, if it does not serve the call. The formulas give the same bits.
bool quantize_cuda(const Tensor& x, const Tensor& index, const Layouts& out);
bool quantize_norm_cuda(const Norm& norm, const Tensor& sum, const Layouts& out);
bool quantize_hidden_cuda(const HiddenStep& step, const Layouts& out);
bool quantize_hidden_backward_cuda(const HiddenStep& step, const Tensor& grad,
                                   const HiddenGradients& out);
void quantize_by_formula(const Tensor& x, const Tensor& index, const Layouts& out);
void quantize_hidden_by_formula(const HiddenStep& step, const Layouts& out);
void quantize_hidden_backward_by_formula(const HiddenStep& step, const Tensor& grad,
                                         const HiddenGradients& out);

// The layouts of some rows (dim -2) or columns (dim -1), from the start of a block.
Layouts part_of(const Layouts& whole, int64_t dim, int64_t first, int64_t count);

}  // namespace torch_ext::ops
