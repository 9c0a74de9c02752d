// The operator linear_cross_entropy, and the private ones that its autograd calls.
#pragma once

#include "ops/blocks/block.h"

namespace torch_ext::ops {

enum class LossReduction : uint8_t { Mean, Sum, None };

template <>
struct Field<LossReduction> {
  using Flat = std::string_view;

  static LossReduction parse(const char* op, Flat name);
  static Flat flatten(LossReduction reduction);
};

struct Loss {
  static constexpr const char* kName = "linear_cross_entropy";
  Tensor input;   // [..., H]
  Tensor weight;  // [V, H]
  Tensor target;  // [...]
  OptionalTensor bias;
  LossReduction reduction = LossReduction::Mean;
  int64_t ignore_index = 0;
  double label_smoothing = 0;
  std::optional<double> softcap;

  static auto fields(auto& x) {
    return std::tie(x.input, x.weight, x.target, x.bias, x.reduction, x.ignore_index,
                    x.label_smoothing, x.softcap);
  }

  ResultSpec check() const;
  Tensor run() const;
  Tensor unfused() const;
  Tensor differentiate(const Loss& to) const;
  Loss autocast();
};

// Gives the loss, and then what the backward pass needs.
struct LossForward {
  static constexpr const char* kName = "_linear_cross_entropy_forward";
  Loss args;
  c10::SymInt chunk_tokens;
  // Whether the input, the weight and the bias get gradients.
  std::array<bool, 3> wanted{};

  static auto fields(auto& x) {
    return std::tuple_cat(Loss::fields(x.args), std::tie(x.chunk_tokens, x.wanted));
  }

  std::vector<Tensor> run() const;
};

// Gives the gradients of the input, the weight and the bias, each if it has a type.
struct LossBackward {
  static constexpr const char* kName = "_linear_cross_entropy_backward";
  Loss args;
  c10::SymInt chunk_tokens;
  Tensor grad;
  at::TensorList state;
  OptionalDtype input_dtype, weight_dtype, bias_dtype;

  static auto fields(auto& x) {
    return std::tuple_cat(
        Loss::fields(x.args),
        std::tie(x.chunk_tokens, x.grad, x.state, x.input_dtype, x.weight_dtype, x.bias_dtype));
  }

  std::tuple<Tensor, Tensor, Tensor> run() const;
};

// What a chunk of tokens gives. The gradient of a token's loss by its logits is
// gradient_unit * row_factors * logit_grads, which leaves a kernel free not to normalise.
struct ChunkResults {
  Tensor losses;  // [tokens]
  // [tokens, V] in the operands' type, on cache lines, and [tokens]. Both may be undefined.
  Tensor logit_grads, row_factors;
};

// Lifts small probabilities into the range of fp16.
inline double gradient_unit(at::ScalarType dtype) { return dtype == at::kHalf ? 0x1p-14 : 1; }

// Takes an input of [tokens, H].
void run_chunk(const Loss& chunk, const ChunkResults& results);

// A pass may take so many bytes of fp32 logits beside the chunk's.
void loss_chunk_cuda(const Loss& chunk, const ChunkResults& results, int64_t sums_bytes);
void scale_rows_cuda(const Tensor& x, const Tensor& factors, const Tensor& out);

// Whether our kernels serve the call. Otherwise ATen's do, and each logit takes more memory.
bool is_fused(const Loss& args);

// On the CPU an error, and on CUDA a device assertion.
void check_classes(const Loss& args);

// How many tokens to take at a time, so that their logits stay within the bound.
c10::SymInt chunk_tokens_for(const Loss& args);

}  // namespace torch_ext::ops
