// The loss and its gradients, one chunk of tokens at a time.
//
// The forward pass multiplies each chunk's logit gradients out at once, for an upstream gradient of
// 1, so that no chunk is computed twice. Only the last one's products for the weight and the bias
// wait for the backward pass: their epilogue scales the fp32 sums of the others, and rounds once.
#include <ATen/OpMathType.h>
#include <ATen/ops/mul.h>

#include "ops/loss/loss.h"
#include "ops/products/gemm_operator.h"

namespace torch_ext::ops {
namespace {

// What the forward pass leaves for the backward pass, in this order. Each is flat and may be empty.
enum State : uint8_t { kRowFactors, kInputSums, kLastChunk, kWeightSums, kBiasSums, kStates };

// A traced graph would be specialised on whether a size is 0 or 1, so each state is this much
// longer.
constexpr int64_t kSpare = 2;

// Whether the input, the weight and the bias get gradients.
using Wanted = std::array<bool, 3>;

std::array<c10::SymInt, kStates> state_sizes(const Loss& args, const c10::SymInt& chunk_tokens,
                                             Wanted wanted) {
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
  return args.input.options().dtype(state == kLastChunk ? dtype : at::toOpMathType(dtype));
}

Tensor matrix_in(const Tensor& flat, int64_t rows, int64_t cols, int64_t pitch) {
  return flat.narrow(0, 0, rows * pitch).view({rows, pitch}).narrow(1, 0, cols);
}

Tensor matrix_in(const Tensor& flat, int64_t rows, int64_t cols) {
  return matrix_in(flat, rows, cols, cols);
}

struct Chunk {
  int64_t begin, end;
  Loss args;

  Tensor of(const Tensor& per_token) const { return per_token.slice(0, begin, end); }

  Tensor logit_grads_in(const Tensor& flat) const {
    const int64_t classes = args.weight.size(0);
    return matrix_in(flat, end - begin, classes,
                     padded_to_lines(classes, flat.scalar_type()).expect_int());
  }
};

// The first chunk is the short one. There is one even without tokens.
std::vector<Chunk> chunks_of(const Loss& args, int64_t chunk_tokens) {
  const Tensor input = as_rows(args.input);
  const Tensor target = args.target.flatten();
  const int64_t tokens = target.size(0);
  TORCH_CHECK(std::min<int64_t>(tokens, 1) <= chunk_tokens && chunk_tokens <= tokens, Loss::kName,
              ": expected chunk_tokens from 1 to ", tokens, ", got ", chunk_tokens);
  std::vector<Chunk> chunks(tokens > 0 ? ceil_div(tokens, chunk_tokens) : 1);
  int64_t end = tokens - (std::ssize(chunks) - 1) * chunk_tokens;
  for (Chunk& chunk : chunks) {
    chunk = {std::max<int64_t>(end - chunk_tokens, 0), end, args};
    chunk.args.input = chunk.of(input);
    chunk.args.target = chunk.of(target);
    end += chunk_tokens;
  }
  return chunks;
}

Tensor rows_scaled(const Tensor& x, const Tensor& factors, Tensor out) {
  if constexpr (kHasCuda) {
    if (factors.scalar_type() == at::kFloat && x.numel() > 0 && can(x.device(), Ability::Run)) {
      scale_rows_cuda(x, factors, out);
      return out;
    }
  }
  return at::mul_out(out, x, factors.unsqueeze(1));
}

// Of the weight, [V, H], and of the bias, [V, 1]. Either may be undefined.
using ParameterSums = std::array<Tensor, 2>;

// Whether the tokens' factors go into their logit gradients, as in PyTorch, and not into the
// narrower input. Upstream gradients may lie further apart than fp16 leaves room for there.
bool scales_logit_grads(const Loss& args) {
  return args.reduction == LossReduction::None && args.input.scalar_type() == at::kHalf;
}

// to = scale * (the chunk's products + before). It may overwrite `scratch`, which is as large as a
// chunk's logit gradients if those are scaled.
void add_chunk(const Chunk& chunk, Tensor logit_grads, Tensor factors, const Factor& scale,
               const ParameterSums& before, const ParameterSums& to, const Tensor& scratch = {}) {
  const Tensor& input = chunk.args.input;
  if (scales_logit_grads(chunk.args)) {
    logit_grads = rows_scaled(logit_grads, factors, chunk.logit_grads_in(scratch));
    factors = factors.ne(0);
  }
  for (const size_t i : {0, 1}) {
    if (!to[i].defined()) continue;
    const Tensor b = i == 0 ? rows_scaled(input, factors, input.new_empty(input.sizes()))
                            : factors.to(input.scalar_type()).unsqueeze(1);
    run_gemm_into({.a = logit_grads.t(), .b = b, .scaling = {as_optional(before[i]), scale, scale}},
                  to[i]);
  }
}

ParameterSums sums_in(const Loss& args, const Tensor& of_weight, const Tensor& of_bias,
                      Wanted wanted) {
  const int64_t classes = args.weight.size(0);
  return {wanted[1] ? matrix_in(of_weight, classes, args.weight.size(1)) : Tensor(),
          wanted[2] ? matrix_in(of_bias, classes, 1) : Tensor()};
}

Tensor count_tokens(const Loss& args) {
  return args.target.to(at::kLong).ne(args.ignore_index).sum();
}

std::vector<Tensor> loss_forward(const Loss& args, const c10::SymInt& chunk_tokens, Wanted wanted) {
  const ResultSpec spec = args.check();
  const auto sizes = state_sizes(args, chunk_tokens, wanted);
  std::vector<Tensor> state(kStates);
  for (int i = 0; i < kStates; ++i) {
    state[i] = at::empty_symint({sizes[i] + kSpare}, state_options(args, i));
  }
  const at::TensorOptions wide = args.input.options().dtype(spec.dtype);
  if (args.input.is_meta()) {
    state.insert(state.begin(), at::empty_symint(spec.shape, wide));
    return state;
  }

  if (!is_fused(args) || args.weight.numel() == 0) check_classes(args);
  const std::vector<Chunk> chunks = chunks_of(args, chunk_tokens.expect_int());
  const Tensor losses = at::empty(args.target.sizes(), wide);
  const bool keeps_last = wanted[1] || wanted[2];
  Tensor buffer = state[kLastChunk];
  if (wanted[0] && !keeps_last) {
    buffer = buffer.new_empty_symint({state_sizes(args, chunk_tokens, {true, true})[kLastChunk]});
  }
  ParameterSums before;
  for (const Chunk& chunk : chunks) {
    if (chunk.begin == chunk.end) break;
    ChunkResults results{chunk.of(losses.view(-1))};
    if (wanted[0] || keeps_last) {
      results.logit_grads = chunk.logit_grads_in(buffer);
      results.row_factors = chunk.of(state[kRowFactors]);
    }
    run_chunk(chunk.args, results);
    if (wanted[0]) {
      run_gemm_into({.a = results.logit_grads, .b = args.weight},
                    chunk.of(matrix_in(state[kInputSums], losses.numel(), args.weight.size(1))));
    }
    if (&chunk != &chunks.back() && args.reduction != LossReduction::None) {
      const ParameterSums sums = sums_in(args, state[kWeightSums], state[kBiasSums], wanted);
      add_chunk(chunk, results.logit_grads, results.row_factors, {}, before, sums);
      before = sums;
    }
  }
  Tensor loss = args.reduction == LossReduction::None ? losses : losses.sum();
  if (args.reduction == LossReduction::Mean) loss.div_(count_tokens(args));
  state.insert(state.begin(), loss);
  return state;
}

// What multiplies each token's logit gradients: one scale, and a factor for each.
struct Upstream {
  Tensor scale, factors;

  Upstream(const Loss& args, const Tensor& grad, const Tensor& row_factors)
      : scale(grad), factors(row_factors) {
    if (args.reduction == LossReduction::Mean) {
      scale = grad.div(count_tokens(args).clamp_min_(1));
    } else if (args.reduction == LossReduction::None) {
      scale = grad.new_ones({});
      factors = grad.flatten().masked_fill(row_factors.eq(0), 0).mul_(row_factors);
    }
    const double unit = gradient_unit(args.input.scalar_type());
    if (unit != 1) scale = scale.mul(unit);
  }

  // The factors are rounded into an operand, which may have the range of fp16.
  void normalise() {
    const Tensor largest = factors.abs().amax().clamp_min_(std::numeric_limits<float>::min());
    scale = scale.mul(largest);
    factors = factors.div(largest);
  }
};

void loss_backward(const Loss& args, int64_t chunk_tokens, const Tensor& grad, at::TensorList state,
                   const std::array<Tensor, 3>& grads) {
  const auto& [input_grad, weight_grad, bias_grad] = grads;
  const Wanted wanted{input_grad.defined(), weight_grad.defined(), bias_grad.defined()};
  const int64_t tokens = args.target.numel();
  Upstream upstream(args, grad, state[kRowFactors].narrow(0, 0, tokens));
  const auto& [scale, factors] = upstream;
  if (wanted[0]) {
    rows_scaled(matrix_in(state[kInputSums], tokens, args.weight.size(1)), factors.mul(scale),
                as_rows(input_grad));
  }
  if (!wanted[1] && !wanted[2]) return;
  if (args.reduction == LossReduction::None && tokens > 0) upstream.normalise();

  const std::vector<Chunk> chunks = chunks_of(args, chunk_tokens);
  const bool computes_again = chunks.size() > 1 && args.reduction == LossReduction::None;
  const Tensor buffer = computes_again || scales_logit_grads(args)
                            ? state[kLastChunk].new_empty(state[kLastChunk].sizes())
                            : Tensor();
  const auto new_sums = [&] {
    const auto flat = [&](const Tensor& like) {
      return grad.new_empty({like.defined() ? like.numel() : 0});
    };
    return sums_in(args, flat(weight_grad), flat(bias_grad), wanted);
  };
  ParameterSums before;
  if (chunks.size() > 1 && !computes_again) {
    before = sums_in(args, state[kWeightSums], state[kBiasSums], wanted);
  } else if (computes_again) {
    const ParameterSums sums = new_sums();
    for (const Chunk& chunk : c10::ArrayRef(chunks).slice(0, chunks.size() - 1)) {
      const Tensor unused = grad.new_empty({2, chunk.end - chunk.begin});
      run_chunk(chunk.args, {unused[0], chunk.logit_grads_in(buffer), unused[1]});
      add_chunk(chunk, chunk.logit_grads_in(buffer), chunk.of(factors), {}, before, sums, buffer);
      before = sums;
    }
  }
  const Chunk& last = chunks.back();
  const auto add_last = [&](const Tensor& each, const Factor& all, const ParameterSums& to) {
    add_chunk(last, last.logit_grads_in(state[kLastChunk]), last.of(each), all, before, to, buffer);
  };
  const ParameterSums to{weight_grad, wanted[2] ? bias_grad.unsqueeze(1) : Tensor()};
  const at::ScalarType dtype = args.input.scalar_type();
  if (!is_fused(args) || can(grad.device(), Ability::Multiply, dtype)) {
    return add_last(factors, {scale}, to);
  }
  // After cuBLAS, a scale from the device takes a pass. Without earlier sums it can go into the
  // operand instead, where that has the range.
  if (chunks.size() == 1 && dtype != at::kHalf) return add_last(factors.mul(scale), {}, to);
  const ParameterSums sums = computes_again ? before : new_sums();
  add_last(factors, {}, sums);
  for (const size_t i : {0, 1}) {
    if (to[i].defined()) rows_scaled(sums[i], scale.expand({to[i].size(0)}), to[i]);
  }
}

}  // namespace

Tensor Loss::run() const {
  check();
  return loss_forward(*this, input.is_meta() ? 0 : chunk_tokens_for(*this), {})[0];
}

std::vector<Tensor> LossForward::run() const { return loss_forward(args, chunk_tokens, wanted); }

std::tuple<Tensor, Tensor, Tensor> LossBackward::run() const {
  const ResultSpec spec = args.check();
  const auto is_like = [&](const Tensor& x, const at::TensorOptions& options, int64_t rank) {
    return x.device() == options.device() && x.dtype() == options.dtype() && x.dim() == rank;
  };
  bool fits = state.size() == kStates &&
              is_like(grad, args.input.options().dtype(spec.dtype), std::ssize(spec.shape));
  // Their lengths are checked where they are cut.
  for (int i = 0; fits && i < kStates; ++i) fits = is_like(state[i], state_options(args, i), 1);
  TORCH_CHECK(fits, Loss::kName, ": expected grad and state to match the forward pass's results");
  const auto allocate = [&](c10::SymIntArrayRef shape, OptionalDtype dtype) {
    return dtype ? at::empty_symint(shape, args.input.options().dtype(*dtype)) : Tensor();
  };
  const std::array grads{allocate(args.input.sym_sizes(), input_dtype),
                         allocate(args.weight.sym_sizes(), weight_dtype),
                         allocate({args.weight.sym_size(0)}, bias_dtype)};
  if (!grad.is_meta()) loss_backward(args, chunk_tokens.expect_int(), grad, state, grads);
  return {grads[0], grads[1], grads[2]};
}

}  // namespace torch_ext::ops
