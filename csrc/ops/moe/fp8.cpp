// moe in FP8. Each expert's rows are padded to whole blocks, so that no scale is shared between
// two. The score goes into the hidden values. It keeps the input, the routing and the
// pre-activations.
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>

#include "ops/blocks/two_layers.h"
#include "ops/edges/operators.h"
#include "ops/moe/formulas.h"
#include "ops/moe/moe.h"

namespace torch_ext::ops {
namespace {

MoeArgs with_whole_blocks(MoeArgs args) {
  const c10::SymInt inner = args.down.sym_size(2);
  if (TORCH_GUARD_OR_FALSE((inner % kScaleBlock).sym_eq(0))) return args;
  const auto each_half = [&](const Tensor& x) {
    return padded_to_blocks(x.unflatten_symint(1, {2, inner}), 1 - x.dim()).flatten(1, 2);
  };
  args.up = each_half(args.up);
  if (given(args.up_bias)) args.up_bias = each_half(*args.up_bias);
  args.down = padded_to_blocks(args.down, -1);
  return args;
}

// For each slot, with the count of experts for one of another rank.
Tensor experts_of_slots(const MoeArgs& args) {
  const Tensor ids = args.expert_ids.flatten();
  return ids.masked_fill(ids.lt(0), args.up.sym_size(0)).clamp_max(args.up.sym_size(0));
}

// Adds up the rows of each token's slots.
Tensor sum_over_slots(const Tensor& rows, const Tensor& index, const Tensor& weights,
                      const Tensor& expert_ids, at::ScalarType dtype) {
  c10::SymDimVector shape(expert_ids.sym_sizes());
  const c10::SymInt tokens = c10::multiply_integers(shape.begin(), shape.end() - 1);
  const Tensor offsets = at::arange(tokens + 1, index.options()).mul(shape.back());
  shape.back() = rows.sym_size(1);
  const EdgeReduceArgs sum{.x = rows,
                           .edges = {index, weights, offsets},
                           .count = tokens,
                           .op = "sum",
                           .out_dtype = dtype};
  return sum.call().view_symint(shape);
}

// The layers, and the row of each slot. One of another rank gets a row of zeros in no group.
std::pair<TwoLayers, Tensor> route_to_blocks(const MoeArgs& args) {
  const Tensor ids = as_rows(args.expert_ids);
  const c10::SymInt experts = args.up.sym_size(0);
  const c10::SymInt slots = ids.sym_numel();
  const c10::SymInt rows = (count_blocks(slots) + slots.min(experts)) * kScaleBlock;
  const Routing routing = run_moe_route(ids, experts);
  const Tensor padding = routing.offsets.diff().neg().remainder(kScaleBlock);
  const Tensor shifts = at::constant_pad_nd(padding.cumsum(0), {1, 0});
  const Tensor owners = experts_of_slots(args);
  const Tensor places = shifts.index_select(0, owners).add(routing.places);
  const Tensor tokens =
      routing.tokens.index_select(0, routing.places).masked_fill(owners.eq(experts), -1);
  const Tensor scores = own_weights(args.expert_weights, args.expert_ids, experts, at::kFloat);
  return {{.first = args.up,
           .down = args.down,
           .is_gated = true,
           .activation = args.activation,
           .offsets = shifts.add(routing.offsets),
           .tokens = tokens.new_full_symint({rows}, -1).scatter(0, places, tokens),
           .scores = scores.new_zeros_symint({rows}).scatter(0, places, scores)},
          places};
}

// Without down_bias.
struct Fp8MoeCall {
  TwoLayers layers;
  Tensor places, pre_activations, result;

  explicit Fp8MoeCall(const MoeArgs& args) {
    std::tie(layers, places) = route_to_blocks(args);
    pre_activations = layers.pre_activations(
        quantize(as_rows(args.input), {Grain::Row}, layers.tokens).plain, args.up_bias);
    const at::ScalarType dtype = args.input.scalar_type();
    result = sum_over_slots(layers.result(pre_activations, {.out_dtype = dtype}, {}), places, {},
                            args.expert_ids, dtype);
  }
};

struct Fp8MoeFunction : torch::autograd::Function<Fp8MoeFunction> {
  static constexpr bool is_traceable = true;
  enum Saved : uint8_t {
    kInput,
    kWeights,
    kUp,
    kDown,
    kBias,
    kIds,
    kOffsets,
    kTokens,
    kScores,
    kPlaces,
    kPreActivations
  };

  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& weights,
                        const Tensor& up, const Tensor& down, const OptionalTensor& up_bias,
                        const MoeArgs& args) {
    const at::AutoDispatchBelowADInplaceOrView below;
    const Fp8MoeCall call(args);
    SavedInputs::save(context, {input, weights, up, down, up_bias});
    // PyTorch keeps no input for frozen weights, so a program may change it.
    SavedInputs::save_tensors(
        context,
        {up.requires_grad() ? args.input : args.input.clone(), weights, args.up, args.down,
         args.up_bias.value_or(Tensor()), args.expert_ids, call.layers.offsets, call.layers.tokens,
         call.layers.scores, call.places, call.pre_activations},
        {kUp, kDown});
    context->saved_data["activation"] = static_cast<int64_t>(args.activation);
    return call.result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_outputs) {
    const Tensor& grad = grad_outputs[0];
    const SavedInputs inputs(context);
    variable_list saved = inputs.tensors();
    const auto activation = static_cast<Activation>(context->saved_data["activation"].toInt());
    if (needs_formula(grad)) {
      saved[kInput] = inputs.in_place_of(kInput, saved[kInput]);
      variable_list grads = gradients_by_formula(
          {saved.begin(), saved.begin() + kIds}, inputs, grad, [&](const variable_list& x) {
            return fp8_moe_formula({x[kInput], saved[kIds], x[kWeights], x[kUp], x[kDown],
                                    activation, as_optional(x[kBias])});
          });
      grads.emplace_back();
      return grads;
    }
    const BackwardGuard guard(grad);
    const TwoLayers layers{
        saved[kUp],    {}, saved[kDown], true, activation, saved[kOffsets], saved[kTokens],
        saved[kScores]};
    auto [input, up, down, bias, scores] = layers.backward(
        as_rows(grad), saved[kPreActivations],
        {inputs.needs_grad(kInput) ? OptionalDtype(saved[kInput].scalar_type()) : std::nullopt,
         inputs.dtype_if_wanted(kUp), inputs.dtype_if_wanted(kDown), inputs.dtype_if_wanted(kBias),
         inputs.needs_grad(kWeights)},
        [&] {
          return quantize(as_rows(saved[kInput]), {.transposed = kTransposedInputGrain},
                          layers.tokens)
              .transposed;
        });
    if (input.defined())
      input = sum_over_slots(input, saved[kPlaces], {}, saved[kIds], inputs.dtype(kInput));
    if (scores.defined()) {
      scores = scores.index_select(0, saved[kPlaces])
                   .to(inputs.dtype(kWeights))
                   .view_symint(inputs.shape(kWeights));
    }
    return {input, scores, up, down, bias, Tensor()};
  }
};

}  // namespace

Tensor fp8_moe(const MoeArgs& args, const MoeArgs* differentiated) {
  const MoeArgs padded = with_whole_blocks(args);
  Tensor result;
  if (differentiated == nullptr) {
    result = Fp8MoeCall(padded).result;
  } else {
    const MoeArgs to = differentiated == &args ? padded : with_whole_blocks(*differentiated);
    result = Fp8MoeFunction::apply(to.input, to.expert_weights, to.up, to.down, to.up_bias, padded);
  }
  if (!given(args.down_bias)) return result;
  const Tensor biases = sum_over_slots(
      at::constant_pad_nd(*args.down_bias, {0, 0, 0, 1}), experts_of_slots(args),
      own_weights(args.expert_weights, args.expert_ids, args.up.sym_size(0), at::kFloat),
      args.expert_ids, at::kFloat);
  return biases.add(result).to(result.scalar_type());
}

Tensor fp8_moe_formula(const MoeArgs& args) {
  const MoeArgs padded = with_whole_blocks(args);
  const at::ScalarType dtype = args.input.scalar_type();
  const auto wide = [](const OptionalTensor& bias) {
    return given(bias) ? OptionalTensor(bias->to(at::kFloat)) : std::nullopt;
  };
  const Routing routing = sort_slots(args.expert_ids, args.up.sym_size(0));
  const auto [gate, up] =
      halves_of(moe_up_formula(rounded_to_fp8(args.input, Grain::Row), routing,
                               rounded_to_fp8(padded.up, kWeightGrain), wide(padded.up_bias))
                    .to(dtype_beside_scores(dtype)));
  return moe_sum_formula(rounded_to_fp8(hidden_of(args.activation, up, gate), Grain::Row), routing,
                         args.expert_ids, args.expert_weights,
                         rounded_to_fp8(padded.down, kWeightGrain), wide(args.down_bias))
      .to(dtype);
}

}  // namespace torch_ext::ops
