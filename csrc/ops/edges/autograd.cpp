// Autograd for the edge operators.
#include "ops/common/autograd.h"

#include "ops/edges/operators.h"

namespace torch_ext::ops {
namespace {

struct EdgeReduceFunction : torch::autograd::Function<EdgeReduceFunction> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* context, const Tensor& x, const OptionalTensor& weights,
                        const EdgeReduce& args) {
    const at::AutoDispatchBelowADInplaceOrView below;
    Tensor result = call(args);
    const Edges& edges = args.edges;
    SavedInputs::save(context, {x, weights});
    const bool keeps_x = !is_linear(args.op) || requires_grad(weights);
    context->save_for_backward({keeps_x ? x : Tensor(), edges.index, edges.weights, edges.offsets,
                                edges.ends, edges.targets});
    auto& data = context->saved_data;
    data["dim"] = c10::maybe_wrap_dim(edges.dim, x.dim());
    data["op"] = std::string(args.op);
    if (args.initial) data["initial"] = args.initial->toDouble();
    return result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const SavedInputs inputs(context);
    const variable_list saved = context->get_saved_variables();
    auto& data = context->saved_data;
    const int64_t dim = data["dim"].toInt();
    const std::string op = data["op"].toStringRef();
    const auto gradient = [&](size_t input) {
      if (!inputs.needs_grad(input)) return Tensor();
      const bool of_weights = input == 1;
      return call(EdgeGradient{
          grads[0],
          of_weights || !is_linear(op) ? saved[0] : Tensor(),
          {saved[1], saved[2], saved[3], saved[4], saved[5], dim},
          inputs.shape(0)[dim],
          op,
          data.count("initial") != 0 ? OptionalScalar(data["initial"].toScalar()) : std::nullopt,
          inputs.dtype(0),
          of_weights});
    };
    return {gradient(0), gradient(1), Tensor()};
  }
};

struct TakeRowsFunction : torch::autograd::Function<TakeRowsFunction> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* context, const Tensor& x, const TakeRows& args) {
    Tensor result = call_below_autograd(args);
    context->save_for_backward({args.index});
    context->saved_data["dim"] = args.dim;
    context->saved_data["sources"] = x.sym_size(args.dim);
    return result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    auto& data = context->saved_data;
    const Edges edges{.targets = context->get_saved_variables()[0], .dim = data["dim"].toInt()};
    return {call(EdgeReduce{grads[0], edges, data["sources"].toSymInt(), "sum"}), Tensor()};
  }
};

Tensor with_autograd(const EdgeReduce& args) {
  const Tensor& weights = args.edges.weights;
  if (is_arg(args.op) || !tracks_gradient(args.x, weights)) return call_below_autograd(args);
  if (has_tangent(args.x, weights)) return args.unfused();
  return EdgeReduceFunction::apply(args.x, as_optional(weights), args);
}

Tensor with_autograd(const EdgeGradient& args) {
  return tracks_gradient(args) ? args.unfused() : call_below_autograd(args);
}

Tensor with_autograd(const TakeRows& args) {
  if (!tracks_gradient(args.x)) return call_below_autograd(args);
  return has_tangent(args.x) ? args.unfused() : TakeRowsFunction::apply(args.x, args);
}

constexpr auto kWithAutograd = [](const auto& args) { return with_autograd(args); };
constexpr auto kUnfused = [](const auto& args) { return args.unfused(); };

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  implement_edge_operators<kWithAutograd>(library, c10::DispatchKey::Autograd);
  // torch.func refuses C++ autograd.
  implement_edge_operators<kUnfused>(library, c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
}

}  // namespace torch_ext::ops
