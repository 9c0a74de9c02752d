// moe in FP8. Each expert's rows are padded to whole blocks, so that no scale is shared between
// two. The score goes into the hidden values. It keeps the input, the routing and the
// pre-activations.
#include <ATen/ops/constant_pad_nd.h>

#include "ops/blocks/fp8_layers.h"
#include "ops/moe/moe.h"

namespace torch_ext::ops {
namespace {

// With halves of whole blocks.
Moe with_whole_blocks(Moe args) {
  const c10::SymInt inner = args.down.sym_size(2);
  const bool interleaved = std::exchange(args.interleaved, false);
  if (!interleaved && TORCH_GUARD_OR_FALSE((inner % kScaleBlock).sym_eq(0))) return args;
  const auto each_half = [&](const Tensor& x) {
    const Tensor halves = interleaved ? x.unflatten_symint(1, {inner, 2}).transpose(1, 2)
                                      : x.unflatten_symint(1, {2, inner});
    return padded_to_blocks(halves, 1 - x.dim()).flatten(1, 2);
  };
  args.up = each_half(args.up);
  if (given(args.up_bias)) args.up_bias = each_half(*args.up_bias);
  args.down = padded_to_blocks(args.down, -1);
  return args;
}

// For each slot, with the count of experts for one of another rank.
Tensor experts_of_slots(const Moe& args) {
  const Tensor ids = args.expert_ids.flatten();
  return ids.masked_fill(ids.lt(0), args.up.sym_size(0)).clamp_max(args.up.sym_size(0));
}

Tensor scores_of_slots(const Moe& args) {
  return own_weights(args.expert_weights, args.expert_ids, args.up.sym_size(0), at::kFloat);
}

// A slot of another rank gets a row of zeros in no group. Such rows have the token -1.
Experts route_to_blocks(const Moe& args) {
  const Tensor ids = as_rows(args.expert_ids);
  const c10::SymInt experts = args.up.sym_size(0);
  const c10::SymInt slots = ids.sym_numel();
  const c10::SymInt rows = (count_blocks(slots) + slots.min(experts)) * kScaleBlock;
  const Routing routing = Routing::of(call(Route{ids, experts}));
  const Tensor padding = routing.offsets.diff().neg().remainder(kScaleBlock);
  const Tensor shifts = at::constant_pad_nd(padding.cumsum(0), {1, 0});
  const Tensor owners = experts_of_slots(args);
  const Tensor places = shifts.index_select(0, owners).add(routing.places);
  const Tensor tokens =
      routing.tokens.index_select(0, routing.places).masked_fill(owners.eq(experts), -1);
  const Tensor scores = scores_of_slots(args);
  return {shifts.add(routing.offsets),
          tokens.new_full_symint({rows}, -1).scatter(0, places, tokens), places, ids.sym_size(1),
          scores.new_zeros_symint({rows}).scatter(0, places, scores)};
}

std::unique_ptr<TwoLayers> layers_of(const Moe& args, const Experts& experts) {
  return fp8_layers({args.up, {}, args.down, args.gating, experts});
}

TwoLayers::Forward fp8_forward(const Moe& args, const Experts& experts, bool keeps) {
  return layers_of(args, experts)
      ->forward(args.input, {args.up_bias.value_or(Tensor())},
                {.out_dtype = args.input.scalar_type()}, keeps);
}

// Without down_bias.
struct Fp8MoeNode {
  enum Input : uint8_t { kInput, kIds, kWeights, kUp, kDown, kBias };
  enum Kept : uint8_t { kPreActivations = kBias + 1, kOffsets, kTokens, kPlaces, kScores };

  static Tensor forward(AutogradContext* context, const Moe& args, const Moe& to) {
    const Experts experts = route_to_blocks(args);
    const TwoLayers::Forward pass = fp8_forward(args, experts, true);
    variable_list saved = tensors_of(args);
    // PyTorch keeps no input for frozen weights, so a program may change it.
    if (!to.up.requires_grad()) saved[kInput] = args.input.clone();
    saved[kPreActivations] = pass.pre_activations;
    saved.insert(saved.end(), {experts.offsets, experts.tokens, experts.places, experts.scores});
    SavedInputs::save_tensors(context, std::move(saved), {kUp, kDown});
    save_gating(context, args.gating);
    return pass.result;
  }

  static variable_list backward(AutogradContext* context, const SavedInputs& inputs,
                                const Tensor& grad) {
    const variable_list saved = inputs.tensors();
    variable_list leading(saved.begin(), saved.begin() + kPreActivations);
    const Moe args = with_tensors(Moe{.gating = saved_gating(context)}, leading);
    if (needs_formula(grad)) {
      leading[kInput] = inputs.in_place_of(kInput, args.input);
      return gradients_by_formula(leading, inputs, grad, [&](const variable_list& x) {
        return with_tensors(args, x).fp8_formula();
      });
    }
    const BackwardGuard guard(grad);
    const auto layers = layers_of(args, {saved[kOffsets], saved[kTokens], saved[kPlaces],
                                         args.expert_ids.sym_size(-1), saved[kScores]});
    const Request wanted{.input = inputs.dtype_if_wanted(kInput),
                         .up = inputs.dtype_if_wanted(kUp),
                         .down = inputs.dtype_if_wanted(kDown),
                         .up_bias = inputs.dtype_if_wanted(kBias),
                         .scores = inputs.needs_grad(kWeights),
                         .up_by_columns = is_by_columns(args.up),
                         .down_by_columns = is_by_columns(args.down)};
    Gradients out = layers->down_backward(grad, saved[kPreActivations], wanted);
    layers->first_backward({args.input}, inputs.shape(kInput), wanted, out);
    if (wanted.scores) {
      out.scores = out.scores.index_select(0, saved[kPlaces])
                       .to(inputs.dtype(kWeights))
                       .view_symint(inputs.shape(kWeights));
    }
    return {out.input, Tensor(), out.scores, out.first.up, out.down, out.bias.up};
  }
};

}  // namespace

Tensor Moe::in_fp8(const Moe* to) const {
  const auto prepared = [](Moe args) {
    args.down_bias.reset();
    return with_whole_blocks(std::move(args));
  };
  const Moe whole = prepared(*this);
  Tensor result = to == nullptr ? fp8_forward(whole, route_to_blocks(whole), false).result
                                : OperatorFunction<Fp8MoeNode>::record(
                                      whole, to == this ? whole : prepared(*to));
  if (!given(down_bias)) return result;
  const Tensor biases = Experts{.slots_per_token = expert_ids.sym_size(-1)}.sum_by_token(
      at::constant_pad_nd(*down_bias, {0, 0, 0, 1}), experts_of_slots(*this),
      scores_of_slots(*this), input.sym_sizes(), at::kFloat);
  return biases.add(result).to(result.scalar_type());
}

Tensor Moe::fp8_formula() const {
  const at::ScalarType dtype = input.scalar_type();
  Moe rounded = with_whole_blocks(*this);
  rounded.input = rounded_to_fp8(input, Grain::Row);
  rounded.up = rounded_to_fp8(rounded.up, kWeightGrain);
  rounded.down = rounded_to_fp8(rounded.down, kWeightGrain);
  for (OptionalTensor* bias : {&rounded.up_bias, &rounded.down_bias}) {
    if (given(*bias)) *bias = (*bias)->to(at::kFloat);
  }
  const Routing routing = sort_slots(expert_ids, up.sym_size(0));
  const Tensor hidden =
      hidden_of(gating, factors_of(rounded.up_formula(routing).to(dtype_beside_scores(dtype))));
  return rounded.sum_formula(rounded_to_fp8(hidden, Grain::Row), routing).to(dtype);
}

}  // namespace torch_ext::ops
