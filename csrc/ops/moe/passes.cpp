// The kernels of moe and of its private operators. Each temporary goes as early as it can.
#include <ATen/ops/arange.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/zeros.h>

#include "ops/edges/operators.h"
#include "ops/moe/formulas.h"
#include "ops/moe/moe.h"
#include "ops/moe/steps.h"
#include "ops/products/grouped_operator.h"
#include "ops/reduce/layout.h"

namespace torch_ext::ops {
namespace {

Tensor dense_matrix(const Tensor& x) { return on_vector_boundary(x.contiguous(), x.size(1)); }

// As a matrix whose rows a kernel can gather in vectors. A copy costs far less than composed steps.
Tensor token_rows(const Tensor& by_token) {
  Tensor rows = as_rows(by_token);
  const bool has_vectors = rows.stride(1) == 1 && rows.stride(0) >= rows.size(1) &&
                           rows.stride(0) * rows.element_size() % kVectorBytes == 0 &&
                           is_aligned(rows.const_data_ptr(), kVectorBytes);
  return has_vectors ? rows : dense_matrix(rows);
}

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

// Adds up each token's rows, into the shape of `by_token`. `weights` are by slot, if defined.
Tensor sum_by_token(const Tensor& by_place, const Routing& routing, const Tensor& weights,
                    const Tensor& by_token, at::ScalarType dtype) {
  const int64_t slots = by_place.size(0);
  if (by_place.numel() == 0) return at::zeros(by_token.sizes(), by_token.options().dtype(dtype));
  const int64_t tokens = by_token.numel() / by_place.size(1);
  TORCH_CHECK(tokens > 0 && slots % tokens == 0,
              "moe: expected equally many slots for each token, got ", slots, " for ", tokens);
  const Tensor offsets = at::arange(0, slots + 1, slots / tokens, routing.places.options());
  const EdgeReduceArgs sum{.x = by_place,
                           .edges = {routing.places, weights, offsets},
                           .count = tokens,
                           .op = "sum",
                           .out_dtype = dtype};
  return sum.call().view(by_token.sizes());
}

MoeForwardResults forward_pass(const MoeKernels* kernels, const MoeArgs& args,
                               bool keeps_pre_activations) {
  Moe::check(args);
  const auto& [input, ids, weights, up, down, activation, up_bias, down_bias, in_fp8] = args;
  Tensor pre_activations = at::empty_symint({ids.sym_numel(), up.sym_size(1)}, input.options());
  const auto results = [&](const Tensor& result, const Routing& routing) -> MoeForwardResults {
    return {result,        pre_activations, routing.offsets,
            routing.slots, routing.tokens,  routing.places};
  };
  if (kernels == nullptr) {
    return results(at::empty_symint(input.sym_sizes(), input.options()),
                   empty_routing(ids, up.sym_size(0)));
  }

  const int64_t experts = up.size(0);
  const MoeSteps steps{kernels};
  const Routing routing = steps.route(as_rows(ids), experts);
  Tensor hidden = at::empty({ids.numel(), down.size(2)}, input.options());
  steps.hidden_forward(token_rows(input), routing, up, up_bias, activation, keeps_pre_activations,
                       pre_activations, hidden);
  if (!keeps_pre_activations) pre_activations.reset();
  const Tensor outputs =
      run_grouped_gemm({{.a = hidden, .b = down.mT(), .bias = down_bias}, routing.offsets});
  hidden.reset();
  const at::ScalarType dtype = input.scalar_type();
  return results(
      sum_by_token(outputs, routing, own_weights(weights, ids, experts, dtype), input, dtype),
      routing);
}

Tensor infer(const MoeKernels* kernels, const MoeArgs& args) {
  if (!args.in_fp8 || kernels == nullptr) return std::get<0>(forward_pass(kernels, args, false));
  Moe::check(args);
  return fp8_moe(args, nullptr);
}

MoeForwardResults train(const MoeKernels* kernels, const MoeArgs& args) {
  TORCH_CHECK(!args.in_fp8, "_moe_forward: expected precision to be None");
  return forward_pass(kernels, args, true);
}

struct RoutePass {
  const MoeKernels* kernels;

  std::vector<Tensor> operator()(const Tensor& ids, c10::SymInt experts) const {  // NOLINT
    const KernelGuard guard;
    TORCH_CHECK(ids.dim() == 2 &&
                    (ids.scalar_type() == at::kInt || ids.scalar_type() == at::kLong) &&
                    experts >= 0,
                "_moe_route: expected a matrix of int32 or int64, and a count of experts");
    const Routing routing = kernels == nullptr ? empty_routing(ids, experts)
                                               : MoeSteps{kernels}.route(ids, experts.expect_int());
    return {routing.offsets, routing.slots, routing.tokens, routing.places};
  }
};

MoeDownBackward::Results down_pass(const MoeKernels* kernels, const MoeDownBackward& args) {
  args.check();
  const Tensor& down = args.down;
  const Tensor& weights = args.expert_weights;
  const auto empty_pre_activation_grads = [&] {
    return at::empty_symint(args.pre_activations.sym_sizes(), down.options());
  };
  if (kernels == nullptr) {
    return {
        args.wants_pre_activations ? empty_pre_activation_grads() : Tensor(),
        args.wants_weights ? at::empty_symint(weights.sym_sizes(), weights.options()) : Tensor(),
        empty_weight_gradient(down, args.down_dtype, args.by_columns),
        empty_bias_gradient(down, args.bias_dtype)};
  }

  const MoeSteps steps{kernels};
  const Routing routing = routing_of(args.routing);
  const int64_t experts = down.size(0);
  const Tensor grad = token_rows(args.grad);
  const Tensor pre_activations = dense_matrix(args.pre_activations);
  const Tensor scores = kTakeRows(
      own_weights(weights, args.expert_ids, experts, down.scalar_type()), routing.slots, 0);
  const int64_t places = scores.size(0);
  // An expert's bias meets the gradients of its tokens along these.
  const Edges edges{routing.tokens, scores, routing.offsets};
  // For each place, the dot product of its token's gradient with the row of its segment.
  const auto dots_with = [&](const Tensor& rows, const Edges& along) {
    return EdgeGradientArgs{rows,
                            grad,
                            along,
                            grad.size(0),
                            "sum",
                            {},
                            grad.scalar_type(),
                            /*of_weights=*/true}
        .call();
  };

  // A score multiplies the narrower hidden values, and their gradient once that is rounded. fp16
  // has no range for either, so there it multiplies the result's gradient first, as in PyTorch.
  const bool scores_first = down.scalar_type() == at::kHalf;
  Tensor rows = grad, factors = scores;
  Routing of_rows = routing;
  Edges by_place{};
  if (scores_first) {
    const Tensor numbers = at::arange(places + 1, routing.tokens.options());
    // A place in no group gets an empty segment, so that not even an inf reaches it.
    by_place = {routing.tokens, scores, numbers.minimum(routing.offsets[-1])};
    rows = EdgeReduceArgs{grad, by_place, places, "sum"}.call();
    factors = at::ones_like(scores);
    of_rows.tokens = numbers.narrow(0, 0, places);
  }

  Tensor pre_activation_grads, weights_grad, down_grad, bias_grad, scaled_hidden, score_grads;
  if (args.down_dtype || (scores_first && args.wants_weights))
    scaled_hidden = at::empty({places, down.size(2)}, down.options());
  if (args.wants_pre_activations || (args.wants_weights && !scores_first)) {
    pre_activation_grads = empty_pre_activation_grads();
    score_grads = at::empty(scores.sizes(), scores.options());
    steps.hidden_backward(rows, of_rows, factors, down, args.activation, pre_activations,
                          pre_activation_grads, scaled_hidden, score_grads);
    if (!args.wants_pre_activations) pre_activation_grads.reset();
  } else if (scaled_hidden.defined()) {
    scale_hidden(pre_activations, factors, args.activation, scaled_hidden);
  }
  if (args.wants_weights) {
    if (scores_first) {
      score_grads = dots_with(
          run_grouped_gemm({{.a = scaled_hidden, .b = down.mT()}, routing.offsets}), by_place);
    }
    if (given(args.down_bias)) score_grads.add_(dots_with(*args.down_bias, edges));
    weights_grad =
        kTakeRows(score_grads, routing.places, 0).to(weights.scalar_type()).view(weights.sizes());
  }
  if (args.down_dtype) {
    down_grad = empty_weight_gradient(down, args.down_dtype, args.by_columns);
    steps.weight_gradient(scaled_hidden, rows, of_rows, /*is_peak=*/false, down_grad.mT());
  }
  if (args.bias_dtype) {
    bias_grad = EdgeReduceArgs{grad, edges, experts, "sum", {}, {}, args.bias_dtype}.call();
  }
  return {pre_activation_grads, weights_grad, down_grad, bias_grad};
}

MoeUpBackward::Results up_pass(const MoeKernels* kernels, const MoeUpBackward& args) {
  args.check();
  const Tensor& up = args.up;
  if (kernels == nullptr) {
    return {empty_gradient(up, args.input.sym_sizes(), args.input_dtype),
            empty_weight_gradient(up, args.up_dtype, args.by_columns),
            empty_bias_gradient(up, args.bias_dtype)};
  }

  const Routing routing = routing_of(args.routing);
  const Tensor grad = dense_matrix(args.grad);
  Tensor input_grad, up_grad, bias_grad;
  // First, so that its rows by place are gone before up's gradient is allocated.
  if (args.input_dtype) {
    input_grad = sum_by_token(run_grouped_gemm({{.a = grad, .b = up}, routing.offsets}), routing,
                              {}, args.input, *args.input_dtype);
  }
  if (args.up_dtype) {
    up_grad = empty_weight_gradient(up, args.up_dtype, args.by_columns);
    MoeSteps{kernels}.weight_gradient(grad, token_rows(args.input), routing, /*is_peak=*/true,
                                      up_grad);
  }
  if (args.bias_dtype) {
    bias_grad = kSegmentReduce(grad, "sum", routing.offsets, {}, 0, {}, {}, args.bias_dtype, false);
  }
  return {input_grad, up_grad, bias_grad};
}

// As Packed, with a backend's kernels.
template <auto kPack, auto kPass>
struct Pass;

template <class Args, class... Flat, Args (*kPack)(Flat...), auto kPass>
struct Pass<kPack, kPass> {
  const MoeKernels* kernels;

  auto operator()(Flat... flat) const {
    const KernelGuard guard;
    return kPass(kernels, kPack(flat...));
  }
};

}  // namespace

void implement_moe(torch::Library& library, c10::DispatchKey backend, const MoeKernels* kernels) {
  const auto implement = [&](const char* name, auto pass) {
    library.impl(name, torch::dispatch(backend, std::move(pass)));
  };
  implement(Moe::kName, Pass<Moe::pack, infer>{kernels});
  implement("_moe_route", RoutePass{kernels});
  implement("_moe_forward", Pass<Moe::pack, train>{kernels});
  implement(MoeDownBackward::kName, Pass<MoeDownBackward::pack, down_pass>{kernels});
  implement(MoeUpBackward::kName, Pass<MoeUpBackward::pack, up_pass>{kernels});
}

}  // namespace torch_ext::ops
