// Autograd for the edge operators.
#include "ops/common/autograd.h"

#include "ops/edges/operators.h"

namespace torch_ext::ops {
namespace {

struct EdgeReduceFunction : torch::autograd::Function<EdgeReduceFunction> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* context, const Tensor& x, const OptionalTensor& weights,
                        const EdgeReduceArgs& args) {
    const at::AutoDispatchBelowADInplaceOrView below;
    Tensor result = args.call();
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
      return EdgeGradientArgs{
          grads[0],
          of_weights || !is_linear(op) ? saved[0] : Tensor(),
          {saved[1], saved[2], saved[3], saved[4], saved[5], dim},
          inputs.shape(0)[dim],
          op,
          data.count("initial") != 0 ? OptionalScalar(data["initial"].toScalar()) : std::nullopt,
          inputs.dtype(0),
          of_weights}
          .call();
    };
    return {gradient(0), gradient(1), Tensor()};
  }
};

struct TakeRowsFunction : torch::autograd::Function<TakeRowsFunction> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& index,
                        int64_t dim) {
    const at::AutoDispatchBelowADInplaceOrView below;
    Tensor result = kTakeRows(x, index, dim);
    context->save_for_backward({index});
    context->saved_data["dim"] = dim;
    context->saved_data["sources"] = x.sym_size(dim);
    return result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    auto& data = context->saved_data;
    const Edges edges{.targets = context->get_saved_variables()[0], .dim = data["dim"].toInt()};
    return {EdgeReduceArgs{grads[0], edges, data["sources"].toSymInt(), "sum"}.call(), Tensor(),
            Tensor()};
  }
};

Tensor reduce_with_autograd(const EdgeReduceArgs& args) {
  const Tensor& weights = args.edges.weights;
  if (!is_arg(parse_op(args.caller(), args.op))) {
    if (has_tangent(args.x, weights)) return args.unfused();
    if (tracks_gradient(args.x, weights))
      return EdgeReduceFunction::apply(args.x, as_optional(weights), args);
  }
  const at::AutoDispatchBelowADInplaceOrView below;
  return args.call();
}

Tensor gradient_with_autograd(const EdgeGradientArgs& args) {
  if (tracks_gradient(args.grad, args.x, args.edges.weights)) return args.unfused();
  const at::AutoDispatchBelowADInplaceOrView below;
  return args.call();
}

Tensor take_rows_with_autograd(const Tensor& x, const Tensor& index, int64_t dim) {
  if (has_tangent(x)) return take_rows_unfused(x, index, dim);
  if (tracks_gradient(x)) return TakeRowsFunction::apply(x, index, dim);
  const at::AutoDispatchBelowADInplaceOrView below;
  return kTakeRows(x, index, dim);
}

template <class Args>
Tensor unfused(const Args& args) {
  return args.unfused();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  implement_edge_operators<reduce_with_autograd, gradient_with_autograd, take_rows_with_autograd>(
      library, c10::DispatchKey::Autograd);
  // torch.func refuses C++ autograd.
  implement_edge_operators<unfused<EdgeReduceArgs>, unfused<EdgeGradientArgs>, take_rows_unfused>(
      library, c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
}

}  // namespace torch_ext::ops
