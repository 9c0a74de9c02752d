// The arguments of linear_cross_entropy, and the step that a backend supplies.
#pragma once

#include "ops/blocks/block.h"

namespace torch_ext::ops {

enum class LossReduction : uint8_t { Mean, Sum, None };

struct LossArgs {
  Tensor input;   // [..., H]
  Tensor weight;  // [V, H]
  Tensor target;  // [...]
  OptionalTensor bias;
  LossReduction reduction = LossReduction::Mean;
  int64_t ignore_index = 0;
  double label_smoothing = 0;
  std::optional<double> softcap;

  template <class Visit>
  auto with_tensors(Visit visit) const {
    return visit(input, weight, target, bias);
  }
};

struct Loss {
  using Args = LossArgs;
  static constexpr const char* kName = "linear_cross_entropy";

  static Args pack(const Tensor& input, const Tensor& weight, const Tensor& target,
                   const OptionalTensor& bias, std::string_view reduction, int64_t ignore_index,
                   double label_smoothing, std::optional<double> softcap);
  static ResultSpec check(const Args& args);
  static Tensor call(const Args& args);
  static Tensor unfused(const Args& args);
  static Tensor differentiate(const Args& args, const Args& differentiated);
  static Args autocast(Args& args);
};

std::string_view name_of(LossReduction reduction);

// Calls an operator that takes the loss's arguments, and then `rest`.
template <class Operator, class... Rest>
auto call_loss(const Operator& op, const LossArgs& args, const Rest&... rest) {
  return op.call(args.input, args.weight, args.target, args.bias, name_of(args.reduction),
                 args.ignore_index, args.label_smoothing, args.softcap, rest...);
}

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
using ChunkKernel = void (*)(const LossArgs& chunk, const ChunkResults& results);

// From gemm and ATen's operators, on any device.
void composed_chunk(const LossArgs& chunk, const ChunkResults& results);

// Whether the Hopper kernel serves the call. Otherwise each logit takes more memory.
bool is_fused(const LossArgs& args);

// On the CPU an error, and on CUDA a device assertion.
void check_classes(const LossArgs& args);

// Null for meta tensors.
void implement_loss(torch::Library& library, c10::DispatchKey backend, ChunkKernel kernel);

// The loss, and then what the backward pass needs.
std::vector<Tensor> run_loss_forward(const LossArgs& args, const c10::SymInt& chunk_tokens,
                                     std::array<bool, 3> wanted);

// The gradients of the input, the weight and the bias, each if it has a type.
std::tuple<Tensor, Tensor, Tensor> run_loss_backward(const LossArgs& args,
                                                     const c10::SymInt& chunk_tokens,
                                                     const Tensor& grad, at::TensorList state,
                                                     std::array<OptionalDtype, 3> dtypes);

// How many tokens to take at a time, so that their logits stay within the bound.
c10::SymInt chunk_tokens_for(const LossArgs& args);

}  // namespace torch_ext::ops
