// moe with LoRA's adapters on frozen experts, which it never adds to their weights. Each adds a
// thin grouped product to its layer's, so a b of zeros leaves the bits of moe.
#include <ATen/ops/baddbmm.h>
#include <ATen/ops/constant_pad_nd.h>

#include "ops/common/layer_checks.h"
#include "ops/moe/moe.h"
#include "ops/products/adapters.h"

namespace torch_ext::ops {
namespace {

struct LoraMoe : Moe {
  static constexpr const char* kName = "_lora_moe";
  // Of up and of down, with a of [E, r, K] and b of [E, N, r].
  std::array<Adapter, 2> adapters;

  static auto fields(auto& x) {
    return std::tuple_cat(Moe::fields(x), Adapter::fields(x.adapters[0]),
                          Adapter::fields(x.adapters[1]));
  }

  const Tensor& weight(size_t layer) const { return layer == 0 ? up : down; }

  void check() const {
    Moe::check();
    TORCH_CHECK(precision == Precision::Own, kName, ": expected precision to be None");
    for (size_t i = 0; i < adapters.size(); ++i) {
      const auto& [a, b, scale, dropout, mask, thin] = adapters.at(i);
      TORCH_CHECK(a.defined() == b.defined() && dropout == 0, kName,
                  ": expected both a and b or neither, and no dropout");
      if (!a.defined()) continue;
      const c10::SymIntArrayRef shape = weight(i).sym_sizes();
      TORCH_CHECK(a.dim() == 3, kName, ": expected a of shape [experts, rank, inputs], got ",
                  a.sym_sizes());
      check_bias(kName, {"a", a}, {shape[0], a.sym_size(1), shape[2]}, {"input", input});
      check_bias(kName, {"b", b}, {shape[0], shape[1], a.sym_size(1)}, {"input", input});
    }
  }

  // With whole vectors in each row.
  ExpertAdapters packed() const {
    ExpertAdapters found;
    for (size_t i = 0; i < adapters.size(); ++i) {
      const Adapter& x = adapters.at(i);
      if (!x) continue;
      const int64_t more = round_up(x.a.size(1), kRankStep) - x.a.size(1);
      const at::ScalarType dtype = input.scalar_type();
      const auto padded = [&](const Tensor& y, at::IntArrayRef pad) {
        return (more > 0 ? at::constant_pad_nd(y, pad) : y).to(dtype).contiguous();
      };
      found.at(i) = {padded(x.a, {0, 0, 0, more}), padded(x.scaled_b(dtype), {0, more})};
    }
    return found;
  }

  // In differentiable operators.
  Moe merged() const {
    Moe whole = *this;
    for (size_t i = 0; i < adapters.size(); ++i) {
      const Adapter& x = adapters.at(i);
      const at::ScalarType dtype = input.scalar_type();
      if (x)
        (i == 0 ? whole.up : whole.down) = at::baddbmm(weight(i), x.scaled_b(dtype), x.a.to(dtype));
    }
    return whole;
  }

  Tensor run() const {
    check();
    if (input.is_meta()) return at::empty_symint(input.sym_sizes(), input.options());
    ExpertAdapters pass = packed();
    return forward(routing(), /*keeps=*/false, &pass).result;
  }

  Tensor unfused() const { return merged().unfused(); }
  Tensor differentiate(const LoraMoe& to) const;

  LoraMoe autocast() {
    for (Adapter& each : adapters) each.autocast();
    return {Moe::autocast(), adapters};
  }
};

// It gives the result, the pre-activations, the routing, and each adapter's thin product.
struct LoraMoeForward : LoraMoe {
  static constexpr const char* kName = "_lora_moe_forward";

  variable_list run() const {
    check();
    const Routing sorted = routing();
    const c10::SymInt slots = expert_ids.sym_numel();
    const auto empty = [&](c10::SymIntArrayRef shape) {
      return at::empty_symint(shape, input.options());
    };
    ExpertAdapters pass = input.is_meta() ? ExpertAdapters{} : packed();
    const TwoLayers::Forward out =
        input.is_meta()
            ? TwoLayers::Forward{empty(input.sym_sizes()), empty({slots, up.sym_size(1)})}
            : forward(sorted, /*keeps=*/true, &pass);
    variable_list results = sorted.members();
    results.insert(results.begin(), {out.result, out.pre_activations});
    for (size_t i = 0; i < adapters.size(); ++i) {
      const c10::SymInt rank = adapters.at(i) ? adapters.at(i).a.sym_size(1) : 0;
      const Tensor& thin = pass.at(i).thin;
      results.push_back(
          thin.defined() ? thin : empty({slots, (rank + kRankStep - 1) / kRankStep * kRankStep}));
    }
    return results;
  }
};

// It gives the gradients of the input, of expert_weights, and of each adapter's a and b.
struct LoraMoeBackward {
  static constexpr const char* kName = "_lora_moe_backward";
  Tensor grad;
  // All but the result of what the forward pass gave.
  variable_list kept;
  OptionalDtype input_dtype;
  bool wants_weights = false;
  LoraMoe args;

  static auto fields(auto& x) {
    return std::tuple_cat(std::tie(x.grad, x.kept, x.input_dtype, x.wants_weights),
                          LoraMoe::fields(x.args));
  }

  // An input or weights that want none get an empty tensor.
  variable_list run() const {
    args.check();
    TORCH_CHECK(kept.size() == 7, kName, ": expected 7 kept tensors, got ", kept.size());
    const auto like = [&](const Tensor& x, OptionalDtype dtype) {
      return dtype ? at::empty_symint(x.sym_sizes(), x.options().dtype(dtype)) : x.new_empty({0});
    };
    const Tensor& scores = args.expert_weights;
    variable_list grads{
        like(args.input, grad.is_meta() ? input_dtype : std::nullopt),
        like(scores, wants_weights ? OptionalDtype(scores.scalar_type()) : std::nullopt)};
    ExpertAdapters pass;
    if (!grad.is_meta()) pass = through_layers(grads);
    for (size_t i = 0; i < pass.size(); ++i) {
      const Adapter& x = args.adapters.at(i);
      if (!x) continue;
      const Tensor a = grads.emplace_back(like(x.a, x.a.scalar_type()));
      Tensor b = grads.emplace_back(like(x.b, x.b.scalar_type()));
      if (grad.is_meta()) continue;
      a.copy_(pass.at(i).a_grad.narrow(1, 0, a.size(1)));
      b.copy_(pass.at(i).b_grad.narrow(2, 0, a.size(1)).mul(x.scale));
    }
    return grads;
  }

 private:
  ExpertAdapters through_layers(variable_list& grads) const {
    ExpertAdapters pass = args.packed();
    for (size_t i = 0; i < pass.size(); ++i) pass.at(i).thin = kept[5 + i];
    const at::TensorList routing = at::TensorList(kept).slice(1, 4);
    const auto [pre_activation_grads, weights_grad, down_grad, bias_grad] =
        MoeDownBackward{.grad = grad,
                        .pre_activations = kept[0],
                        .expert_ids = args.expert_ids,
                        .expert_weights = args.expert_weights,
                        .down = args.down,
                        .down_bias = args.down_bias,
                        .routing = routing,
                        .gating = args.gating,
                        .wants_pre_activations = true,
                        .wants_weights = wants_weights,
                        .interleaved = args.interleaved,
                        .adapters = &pass}
            .run();
    const Tensor input_grad = std::get<0>(MoeUpBackward{.grad = pre_activation_grads,
                                                        .input = args.input,
                                                        .up = args.up,
                                                        .routing = routing,
                                                        .input_dtype = input_dtype,
                                                        .adapters = &pass}
                                              .run());
    if (input_dtype) grads[0] = input_grad;
    if (wants_weights) grads[1] = weights_grad;
    return pass;
  }
};

struct LoraMoeNode {
  enum Input : uint8_t { kInput, kIds, kWeights, kUp, kDown, kUpBias, kDownBias, kAdapters };

  static Tensor forward(AutogradContext* context, const LoraMoe& args, const LoraMoe& /*to*/) {
    const variable_list found = call(LoraMoeForward{args});
    variable_list saved = tensors_of(args);
    saved.insert(saved.end(), found.begin() + 1, found.end());
    SavedInputs::save_tensors(context, std::move(saved), {kUp, kDown});
    save_gating(context, args.gating);
    save_adapters(context, args.adapters);
    context->saved_data["interleaved"] = args.interleaved;
    return found[0];
  }

  static variable_list backward(AutogradContext* context, const SavedInputs& inputs,
                                const Tensor& grad) {
    const variable_list saved = inputs.tensors();
    const auto kept = saved.begin() + static_cast<int64_t>(inputs.count());
    LoraMoe args = with_tensors(LoraMoe{}, saved);
    args.gating = saved_gating(context);
    args.interleaved = context->saved_data["interleaved"].toBool();
    load_adapters(context, args.adapters);
    if (needs_formula(grad)) {
      return gradients_by_formula({saved.begin(), kept}, inputs, grad, [&](const variable_list& x) {
        return with_tensors(args, x).unfused();
      });
    }
    const BackwardGuard guard(grad);
    const variable_list found = call(LoraMoeBackward{grad,
                                                     {kept, saved.end()},
                                                     inputs.dtype_if_wanted(kInput),
                                                     inputs.needs_grad(kWeights),
                                                     args});
    variable_list grads(inputs.count());
    auto next = found.begin();
    for (size_t i = 0; i < grads.size(); ++i) {
      if (i != kInput && i != kWeights && (i < kAdapters || !inputs.is_given(i))) continue;
      const Tensor& x = *next++;
      if (inputs.needs_grad(i)) grads[i] = x;
    }
    return grads;
  }
};

// Experts that learn need a gradient as large as the sum, so forming that costs little more.
Tensor LoraMoe::differentiate(const LoraMoe& to) const {
  if (!tracks_gradient(to.up, to.down, up_bias, down_bias))
    return OperatorFunction<LoraMoeNode>::record(*this, to);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  return call(merged());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  const std::string keywords =
      c10::str(moe_keywords(), ", ", Adapter::schema("0"), ", ", Adapter::schema("1"));
  const std::string all = c10::str(kMoePositional, ", ", keywords, ") -> Tensor[]");
  BlockOperator<LoraMoe>::define(library, kMoePositional, keywords);
  define_step<LoraMoeForward>(library, "(" + all);
  define_step<LoraMoeBackward>(
      library, "(Tensor grad, Tensor[] kept, ScalarType? input_dtype, bool wants_weights, " + all);
}

}  // namespace torch_ext::ops
