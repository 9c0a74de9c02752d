// The loss and its gradients, one chunk of the labelled tokens at a time.
//
// The forward pass multiplies each chunk's logit gradients out at once, for an upstream gradient of
// 1, so that no chunk is computed twice. Only the first one's products for the weight and the bias
// wait for the backward pass: their epilogue scales the fp32 sums of the others, and rounds once.
#include "ops/loss/passes.h"

#include <ATen/OpMathType.h>

#include "ops/loss/budget.h"
#include "ops/loss/chunk.h"

namespace torch_ext::ops {
namespace {

// What the forward pass leaves for the backward pass, in this order. Each is flat and may be empty.
enum State : uint8_t { kRowFactors, kInputSums, kKeptChunk, kWeightSums, kBiasSums, kStates };

// A traced graph would be specialised on whether a size is 0 or 1, so each state is this much
// longer.
constexpr int64_t kSpare = 2;

std::array<c10::SymInt, kStates> state_sizes(const Loss& args, const c10::SymInt& chunk_tokens,
                                             Learns wanted) {
  const c10::SymInt tokens = args.target.sym_numel();
  const c10::SymInt classes = args.weight.sym_size(0);
  const c10::SymInt pitch = padded_to_lines(classes, args.input.scalar_type());
  // Each token's own upstream gradient would have to be known before its products.
  const c10::SymInt has_sums =
      args.reduction == LossReduction::None ? 0 : (tokens - chunk_tokens).max(0).min(1);
  return {tokens, wanted[0] ? args.input.sym_numel() : 0,
          wanted[1] || wanted[2] ? chunk_tokens * pitch : 0,
          wanted[1] ? has_sums * args.weight.sym_numel() : 0, wanted[2] ? has_sums * classes : 0};
}

at::TensorOptions state_options(const Loss& args, int state) {
  const at::ScalarType dtype = args.input.scalar_type();
  return args.input.options().dtype(state == kKeptChunk ? dtype : at::toOpMathType(dtype));
}

Tensor matrix_in(const Tensor& flat, int64_t rows, int64_t cols, int64_t pitch) {
  return flat.narrow(0, 0, rows * pitch).view({rows, pitch}).narrow(1, 0, cols);
}

Tensor matrix_in(const Tensor& flat, int64_t rows, int64_t cols) {
  return matrix_in(flat, rows, cols, cols);
}

Tensor logit_grads_in(const Tensor& flat, const Chunk& chunk) {
  const int64_t classes = chunk.args.weight.size(0);
  return matrix_in(flat, chunk.rows(), classes,
                   padded_to_lines(classes, flat.scalar_type()).expect_int());
}

Loss with_rows(Loss args) {
  args.input = as_rows(args.input);
  return args;
}

// It has the first labelled tokens, so it is the last to be empty. There is one even without
// tokens.
Chunk kept_chunk(const Loss& args, const Labelled& labelled, int64_t chunk_tokens) {
  const int64_t tokens = args.target.numel();
  TORCH_CHECK(std::min<int64_t>(tokens, 1) <= chunk_tokens && chunk_tokens <= tokens, args.caller(),
              ": expected chunk_tokens from 1 to ", tokens, ", got ", chunk_tokens);
  return {args, labelled, 0, std::min(chunk_tokens, labelled.rows())};
}

// Of the weight, [V, H], and of the bias, [V, 1]. Either may be undefined.
using ParameterSums = std::array<Tensor, 2>;

// Whether the tokens' factors go into their logit gradients, as in PyTorch, and not into the
// narrower input. Upstream gradients may lie further apart than fp16 leaves room for there.
bool scales_logit_grads(const Loss& args) {
  return args.reduction == LossReduction::None && args.input.scalar_type() == at::kHalf;
}

// What a chunk's logit gradients are multiplied by, for the weight or for the bias.
Tensor other_operand(const Chunk& chunk, const Tensor& factors, bool is_for_bias) {
  return is_for_bias ? factors.to(chunk.args.input.dtype()).unsqueeze(1) : chunk.input(factors);
}

// to = scale * (the chunk's products + before). It may overwrite `scratch`, which is as large as a
// chunk's logit gradients if those are scaled.
void add_chunk(const Chunk& chunk, Tensor logit_grads, Tensor factors, const Factor& scale,
               const ParameterSums& before, const ParameterSums& to, const Tensor& scratch = {}) {
  if (scales_logit_grads(chunk.args)) {
    logit_grads = ScaledRows{logit_grads, {}, factors}.into(logit_grads_in(scratch, chunk));
    factors = factors.ne(0).to(at::kFloat);
  }
  // The earlier sums were never written if all labelled tokens are in the first chunk.
  Factor of_before = scale;
  if (chunk.begin == 0 && chunk.leaves_out_rows() && (before[0].defined() || before[1].defined())) {
    of_before = {chunk.labelled.count.gt(chunk.end).mul(scale.tensor.value())};
  }
  for (const size_t i : {0, 1}) {
    if (!to[i].defined()) continue;
    const Tensor b = other_operand(chunk, factors, i == 1);
    chunk.sum_over_rows(
        {.a = logit_grads.t(), .b = b, .scaling = {as_optional(before[i]), scale, of_before}},
        to[i]);
  }
}

ParameterSums sums_in(const Loss& args, const Tensor& of_weight, const Tensor& of_bias,
                      Learns wanted) {
  const int64_t classes = args.weight.size(0);
  return {wanted[1] ? matrix_in(of_weight, classes, args.weight.size(1)) : Tensor(),
          wanted[2] ? matrix_in(of_bias, classes, 1) : Tensor()};
}

// From the values of the labelled rows.
variable_list results_from(const Tensor& values, const Loss& args, const Labelled& labelled) {
  if (args.reduction != LossReduction::None) {
    const Tensor sum = values.sum();
    return {args.reduction == LossReduction::Mean ? sum.div_(labelled.count) : sum};
  }
  if (args.is_logprobs) values[kLosses].neg_();
  variable_list results;
  for (int64_t i = 0; i < values.size(0); ++i) {
    const Tensor each = at::empty(args.target.sizes(), values.options());
    ScaledRows{values[i].unsqueeze(1), labelled.row_of}.into(each.view({each.numel(), 1}));
    results.push_back(i == kIsTop1 ? each.ne(0) : each);
  }
  return results;
}

variable_list run_chunks(const Loss& args, int64_t chunk_tokens, Learns wanted,
                         const variable_list& state) {
  const Labelled labelled(args);
  const Chunk kept = kept_chunk(args, labelled, chunk_tokens);
  std::vector<Chunk> chunks = chunks_from(args, labelled, chunk_tokens, chunk_tokens);
  chunks.push_back(kept);
  const Tensor values =
      state[kRowFactors].new_empty({args.statistics ? kLossResults : 1, labelled.rows()});
  const bool keeps = wanted[1] || wanted[2];
  Tensor buffer = state[kKeptChunk];
  if (wanted[0] && !keeps) {
    buffer = buffer.new_empty_symint({state_sizes(args, chunk_tokens, {true, true})[kKeptChunk]});
  }
  ParameterSums before;
  for (const Chunk& chunk : chunks) {
    ChunkResults results{chunk.of(values, 1)};
    if (wanted[0] || keeps) {
      results.logit_grads = logit_grads_in(buffer, chunk);
      results.row_factors = chunk.of(state[kRowFactors]);
    }
    chunk.run(results);
    if (wanted[0]) {
      const Tensor sums = matrix_in(state[kInputSums], labelled.rows(), args.weight.size(1));
      chunk.multiply_rows({.a = results.logit_grads, .b = args.weight}, chunk.of(sums));
    }
    if (keeps && &chunk != &chunks.back() && args.reduction != LossReduction::None) {
      const ParameterSums sums = sums_in(args, state[kWeightSums], state[kBiasSums], wanted);
      add_chunk(chunk, results.logit_grads, results.row_factors, {}, before, sums);
      before = sums;
    }
  }
  return results_from(values, args, labelled);
}

// A token's value for each labelled row.
Tensor of_rows(const Tensor& of_tokens, const Labelled& labelled) {
  const Tensor column = of_tokens.reshape({of_tokens.numel(), 1});
  return ScaledRows{column, labelled.token_of}.as_new().squeeze(1);
}

// What multiplies each row's logit gradients: one scale, and a factor for each.
struct Upstream {
  Tensor scale, factors;
  // The tokens' own gradients in those factors, if they have any.
  Tensor own;

  Upstream(const Loss& args, const Labelled& labelled, const Tensor& grad,
           const Tensor& row_factors)
      : scale(grad), factors(row_factors) {
    const double unit = gradient_unit(args.input.scalar_type()) / args.temperature;
    if (args.reduction == LossReduction::None) {
      scale = grad.new_full({}, args.is_logprobs ? -unit : unit);
      own = of_rows(grad, labelled);
      factors = own.mul(row_factors);
      return;
    }
    if (args.reduction == LossReduction::Mean) scale = grad.div(labelled.count.clamp_min(1));
    if (unit != 1) scale = scale.mul(unit);
  }

  // The factors are rounded into an operand, which may have the range of fp16.
  void normalise() {
    const Tensor largest = factors.abs().amax().clamp_min_(std::numeric_limits<float>::min());
    scale = scale.mul(largest);
    factors = factors.div(largest);
    own = own.div(largest);
  }
};

// Of the input, the weight and the bias. Each may be undefined.
using LossGrads = std::array<Tensor, 3>;

ParameterSums new_sums(const Loss& args, const LossGrads& grads) {
  const auto flat = [&](const Tensor& like) {
    return at::empty({like.defined() ? like.numel() : 0}, state_options(args, kWeightSums));
  };
  return sums_in(args, flat(grads[1]), flat(grads[2]),
                 {false, grads[1].defined(), grads[2].defined()});
}

ParameterSums as_matrices(const LossGrads& grads) {
  return {grads[1], grads[2].defined() ? grads[2].unsqueeze(1) : Tensor()};
}

void from_state(const Loss& args, int64_t chunk_tokens, const Tensor& grad, at::TensorList state,
                const LossGrads& grads) {
  const Learns wanted{grads[0].defined(), grads[1].defined(), grads[2].defined()};
  const Labelled labelled(args);
  const Chunk kept = kept_chunk(args, labelled, chunk_tokens);
  Upstream upstream(args, labelled, grad, state[kRowFactors].narrow(0, 0, labelled.rows()));
  const auto& [scale, factors, own] = upstream;
  if (wanted[0]) {
    const Tensor sums = matrix_in(state[kInputSums], labelled.rows(), args.weight.size(1));
    ScaledRows{sums, labelled.row_of, factors.mul(scale), true}.into(as_rows(grads[0]));
  }
  if (!wanted[1] && !wanted[2]) return;
  if (own.defined() && labelled.rows() > 0) upstream.normalise();

  const bool has_others = chunk_tokens < args.target.numel();
  const bool computes_again = has_others && own.defined();
  const bool is_one_product =
      computes_again && wanted[1] && sums_in_one_product(args, chunk_tokens);
  const int64_t again = is_one_product   ? args.target.numel() - chunk_tokens
                        : computes_again ? recomputed_tokens_for(args, chunk_tokens)
                                         : 0;
  const Tensor buffer = state[kKeptChunk].new_empty_symint(
      {state_sizes(args, scales_logit_grads(args) ? chunk_tokens : again, wanted)[kKeptChunk]});
  const auto computed_again = [&](const Chunk& chunk) {
    ChunkResults results{grad.new_empty({1, chunk.rows()}), logit_grads_in(buffer, chunk),
                         grad.new_empty({chunk.rows()})};
    chunk.run(results);
    results.row_factors.mul_(chunk.of(own));
    return results;
  };
  const ParameterSums to = as_matrices(grads);
  if (is_one_product) {
    const Chunk rest{args, labelled, chunk_tokens, chunk_tokens + again};
    const ChunkResults others = computed_again(rest);
    for (const size_t i : {0, 1}) {
      if (!to[i].defined()) continue;
      kept.sum_over_rows(
          {.a = logit_grads_in(state[kKeptChunk], kept).t(),
           .b = other_operand(kept, kept.of(factors), i == 1),
           .scaling = {.alpha = {scale}}},
          to[i], {{others.logit_grads.t()}, {other_operand(rest, others.row_factors, i == 1).t()}});
    }
    return;
  }
  ParameterSums before;
  if (computes_again) {
    const ParameterSums sums = new_sums(args, grads);
    for (const Chunk& chunk : chunks_from(args, labelled, chunk_tokens, again)) {
      const ChunkResults results = computed_again(chunk);
      add_chunk(chunk, results.logit_grads, results.row_factors, {}, before, sums, buffer);
      before = sums;
    }
  } else if (has_others) {
    before = sums_in(args, state[kWeightSums], state[kBiasSums], wanted);
  }
  const auto add_kept = [&](const Tensor& each, const Factor& all, const ParameterSums& to) {
    add_chunk(kept, logit_grads_in(state[kKeptChunk], kept), kept.of(each), all, before, to,
              buffer);
  };
  const at::ScalarType dtype = args.input.scalar_type();
  if (!is_fused(args) || can(grad.device(), Ability::Multiply, dtype)) {
    return add_kept(factors, {scale}, to);
  }
  // After cuBLAS, a scale from the device takes a pass. Without earlier sums it can go into the
  // operand instead, where that has the range.
  if (!has_others && dtype != at::kHalf) return add_kept(factors.mul(scale), {}, to);
  const ParameterSums sums = computes_again ? before : new_sums(args, grads);
  add_kept(factors, {}, sums);
  for (const size_t i : {0, 1}) {
    if (to[i].defined()) ScaledRows{sums[i], {}, scale.expand({to[i].size(0)})}.into(to[i]);
  }
}

// The entropy's gradient is no multiple of the loss's, so all logits are computed again.
void with_entropy(const Loss& args, const LossGradients& wanted, const LossGrads& grads) {
  const Labelled labelled(args);
  const Tensor of_losses = of_rows(wanted.grad, labelled).neg_();
  const Tensor of_entropies = of_rows(wanted.entropy_grad, labelled);
  const Tensor input_sums =
      of_losses.new_empty({grads[0].defined() ? labelled.rows() : 0, args.weight.size(1)});
  const ParameterSums sums = new_sums(args, grads), to = as_matrices(grads);
  for (const Tensor& each : sums) {
    if (each.defined()) each.zero_();
  }
  const int64_t kept = to[0].defined() || to[1].defined() ? wanted.chunk_tokens.expect_int() : 0;
  for (const Chunk& chunk : chunks_from(args, labelled, 0, entropy_tokens_for(args, kept))) {
    const Tensor x = chunk.logit_gradients(chunk.of(of_losses), chunk.of(of_entropies));
    if (grads[0].defined()) run_gemm_into({.a = x, .b = args.weight}, chunk.of(input_sums));
    for (const size_t i : {0, 1}) {
      if (!to[i].defined()) continue;
      const Tensor b = i == 0 ? chunk.input() : x.new_ones({chunk.rows(), 1});
      run_gemm_into({.a = x.t(), .b = b, .scaling = {.c = sums[i]}}, sums[i]);
    }
  }
  if (grads[0].defined()) ScaledRows{input_sums, labelled.row_of}.into(as_rows(grads[0]));
  for (const size_t i : {0, 1}) {
    if (to[i].defined()) to[i].copy_(sums[i]);
  }
}

}  // namespace

variable_list loss_forward(const Loss& args, const c10::SymInt& chunk_tokens, Learns wanted) {
  const ResultSpec spec = args.check();
  const auto sizes = state_sizes(args, chunk_tokens, wanted);
  variable_list state(kStates), results;
  for (int i = 0; i < kStates; ++i) {
    state[i] = at::empty_symint({sizes[i] + kSpare}, state_options(args, i));
  }
  if (args.input.is_meta()) {
    for (int i = 0; i < (args.statistics ? kLossResults : 1); ++i) {
      const at::ScalarType dtype = i == kIsTop1 ? at::kBool : spec.dtype;
      results.push_back(at::empty_symint(spec.shape, args.input.options().dtype(dtype)));
    }
  } else {
    results = run_chunks(with_rows(args), chunk_tokens.expect_int(), wanted, state);
  }
  results.insert(results.end(), state.begin(), state.end());
  return results;
}

std::tuple<Tensor, Tensor, Tensor> LossGradients::of(const Loss& args) const {
  const ResultSpec spec = args.check();
  const auto is_like = [&](const Tensor& x, const at::TensorOptions& options) {
    return x.device() == options.device() && x.dtype() == options.dtype();
  };
  const auto is_upstream = [&](const Tensor& x) {
    return is_like(x, args.input.options().dtype(spec.dtype)) &&
           expect_same_shape(x.sym_sizes(), spec.shape);
  };
  bool fits = state.size() == kStates && is_upstream(grad) &&
              (!entropy_grad.defined() || is_upstream(entropy_grad));
  // Their lengths are checked where they are cut.
  for (int i = 0; fits && i < kStates; ++i) {
    fits = is_like(state[i], state_options(args, i)) && state[i].dim() == 1;
  }
  TORCH_CHECK(fits, args.caller(), ": expected grad and state to match the forward pass's results");
  const auto allocate = [&](c10::SymIntArrayRef shape, OptionalDtype dtype) {
    return dtype ? at::empty_symint(shape, args.input.options().dtype(*dtype)) : Tensor();
  };
  const LossGrads grads{allocate(args.input.sym_sizes(), dtypes[0]),
                        allocate(args.weight.sym_sizes(), dtypes[1]),
                        allocate({args.weight.sym_size(0)}, dtypes[2])};
  if (grad.is_meta()) return {grads[0], grads[1], grads[2]};
  if (entropy_grad.defined() && args.weight.size(0) > 0) {
    with_entropy(with_rows(args), *this, grads);
  } else {
    from_state(with_rows(args), chunk_tokens.expect_int(), grad, state, grads);
  }
  return {grads[0], grads[1], grads[2]};
}

}  // namespace torch_ext::ops
