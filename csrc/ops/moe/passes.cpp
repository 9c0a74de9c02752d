// The kernels of moe and of its private operators: the two layers, between a routing and a sum.
#include <ATen/ops/arange.h>
#include <ATen/ops/frexp.h>

#include "ops/blocks/own_layers.h"
#include "ops/edges/operators.h"
#include "ops/moe/moe.h"

namespace torch_ext::ops {
namespace {

// Undefined without a type.
Tensor empty_gradient(const Tensor& like, c10::SymIntArrayRef shape, OptionalDtype dtype) {
  return dtype ? at::empty_symint(shape, like.options().dtype(*dtype)) : Tensor();
}

Tensor empty_weight_gradient(const Tensor& weight, OptionalDtype dtype, bool by_columns) {
  if (!dtype || !by_columns) return empty_gradient(weight, weight.sym_sizes(), dtype);
  return empty_gradient(weight, weight.mT().sym_sizes(), dtype).mT();
}

Tensor empty_bias_gradient(const Tensor& weight, OptionalDtype dtype) {
  return empty_gradient(weight, weight.sym_sizes().slice(0, 2), dtype);
}

// What is left of each score beside a power of two, above a half and up to 1.
Tensor fractions_of(const Tensor& scores) {
  const Tensor fractions = std::get<0>(at::frexp(scores)).abs_();
  return fractions.where(fractions.gt(0.5).logical_and_(fractions.lt(1)), 1);
}

}  // namespace

Routing Moe::routing() const {
  return Routing::of(Route{as_rows(expert_ids), up.sym_size(0)}.run());
}

TwoLayers::Forward Moe::forward(const Routing& sorted, bool keeps, ExpertAdapters* adapters) const {
  const Experts experts{
      .offsets = sorted.offsets,
      .tokens = sorted.tokens,
      .places = sorted.places,
      .slots_per_token = expert_ids.size(-1),
      .weights = own_weights(expert_weights, expert_ids, up.size(0), input.scalar_type())};
  return OwnLayers({up, {}, down, gating, experts, interleaved, {}, {}, adapters})
      .forward(input, {up_bias.value_or(Tensor())}, {.bias = down_bias}, keeps);
}

Tensor Moe::run() const {
  check();
  if (input.is_meta()) return at::empty_symint(input.sym_sizes(), input.options());
  if (precision == Precision::Fp8) return in_fp8(nullptr);
  return forward(routing(), false).result;
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> MoeForward::run() const {
  TORCH_CHECK(precision == Precision::Own, kName, ": expected precision to be None");
  check();
  const Routing sorted = routing();
  const auto empty = [&](c10::SymIntArrayRef shape) {
    return at::empty_symint(shape, input.options());
  };
  const TwoLayers::Forward pass =
      input.is_meta() ? TwoLayers::Forward{empty(input.sym_sizes()),
                                           empty({expert_ids.sym_numel(), up.sym_size(1)})}
                      : forward(sorted, true);
  return {pass.result,  pass.pre_activations, sorted.offsets,
          sorted.slots, sorted.tokens,        sorted.places};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> MoeDownBackward::run() const {
  check();
  if (down.is_meta()) {
    const auto like_if = [](bool is_wanted, const Tensor& x) {
      return is_wanted ? at::empty_symint(x.sym_sizes(), x.options()) : Tensor();
    };
    return {like_if(wants_pre_activations, pre_activations), like_if(wants_weights, expert_weights),
            empty_weight_gradient(down, down_dtype, by_columns),
            empty_bias_gradient(down, bias_dtype)};
  }

  const auto [offsets, slots, tokens, places] = Routing::of(routing);
  const Tensor by_token = as_rows(grad);
  const Tensor scores = call(TakeRows{
      own_weights(expert_weights, expert_ids, down.size(0), down.scalar_type()), slots, 0});
  // An expert's bias meets the gradients of its tokens along these.
  const Edges edges{tokens, scores, offsets};
  // For each place, the dot product of its token's gradient with the row of its segment.
  const auto dots_with = [&](const Tensor& rows, const Edges& along) {
    return call(EdgeGradient{rows,
                             by_token,
                             along,
                             by_token.size(0),
                             "sum",
                             {},
                             grad.scalar_type(),
                             /*of_weights=*/true});
  };

  // A score multiplies the narrower hidden values, and their gradient once that is rounded. fp16
  // has no range for either, so there its power of two multiplies the result's gradient first,
  // which adds no rounding.
  const bool scores_first = down.scalar_type() == at::kHalf;
  Tensor rows = by_token;
  Experts experts{.offsets = offsets, .tokens = tokens, .scores = scores};
  Edges by_place{};
  if (scores_first) {
    const int64_t count = scores.size(0);
    const Tensor numbers = at::arange(count + 1, tokens.options());
    experts.scores = fractions_of(scores);
    // A place in no group gets an empty segment, so that not even an inf reaches it.
    by_place = {tokens, scores.div(experts.scores), numbers.minimum(offsets[-1])};
    rows = call(EdgeReduce{by_token, by_place, count, "sum"});
    experts.tokens = numbers.narrow(0, 0, count);
  }

  const OwnLayers layers({{}, {}, down, gating, experts, interleaved, {}, {}, adapters});
  Gradients out = layers.down_backward(rows, pre_activations,
                                       {.down = down_dtype,
                                        .scores = wants_weights && !scores_first,
                                        .pre_activations = wants_pre_activations,
                                        .hidden = wants_weights && scores_first,
                                        .down_by_columns = by_columns});
  rows.reset();
  Tensor weights_grad;
  Tensor bias_grad;
  if (wants_weights) {
    if (scores_first) {
      out.scores =
          dots_with(layers.experts_again(out.hidden.values), by_place).div_(experts.scores);
    }
    if (given(down_bias)) out.scores.add_(dots_with(*down_bias, edges));
    weights_grad = call(TakeRows{out.scores, places, 0})
                       .to(expert_weights.scalar_type())
                       .view(expert_weights.sizes());
  }
  if (bias_dtype) {
    bias_grad = call(EdgeReduce{by_token, edges, down.size(0), "sum", {}, {}, bias_dtype});
  }
  return {wants_pre_activations ? out.pre_activations.values : Tensor(), weights_grad, out.down,
          bias_grad};
}

std::tuple<Tensor, Tensor, Tensor> MoeUpBackward::run() const {
  check();
  if (up.is_meta()) {
    return {empty_gradient(up, input.sym_sizes(), input_dtype),
            empty_weight_gradient(up, up_dtype, by_columns), empty_bias_gradient(up, bias_dtype)};
  }
  const auto [offsets, slots, tokens, places] = Routing::of(routing);
  const int64_t count = c10::multiply_integers(input.sizes().slice(0, input.dim() - 1));
  const int64_t each = count > 0 ? slots.size(0) / count : 0;
  TORCH_CHECK(each * count == slots.size(0), kName,
              ": expected equally many slots for each token, got ", slots.size(0), " for ", count);
  Gradients out{.pre_activations = {grad.contiguous()}};
  const OwnLayers layers(
      {.up = up, .experts = {offsets, tokens, places, each}, .expert_adapters = adapters});
  layers.through_first_adapter(out.pre_activations.values, input);
  layers.first_backward(
      {input}, input.sym_sizes(),
      {.input = input_dtype, .up = up_dtype, .up_bias = bias_dtype, .up_by_columns = by_columns},
      out);
  return {out.input, out.first.up, out.bias.up};
}

}  // namespace torch_ext::ops
