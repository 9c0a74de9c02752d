// What operators share that are made of private steps, with an autograd function around them.
#pragma once

#include <ATen/ops/empty_strided.h>
#include <torch/csrc/autograd/autograd.h>

#include "ops/common/arguments.h"

namespace torch_ext::ops {

// [..., N] as [rows, N], also when N is 0.
inline Tensor as_rows(const Tensor& x) {
  if (x.dim() == 2) return x;
  const c10::SymInt rows = c10::multiply_integers(x.sym_sizes().slice(0, x.dim() - 1));
  return x.reshape_symint({rows, x.sym_size(-1)});
}

// A result for autograd, whose values nothing reads before they are set, or at all.
inline Tensor without_values(c10::SymIntArrayRef shape, const at::TensorOptions& options) {
  return at::empty_strided_symint(shape, c10::SymDimVector(shape.size(), 0), options);
}

// The length of a row that starts on a cache line.
inline c10::SymInt padded_to_lines(const c10::SymInt& cols, at::ScalarType dtype) {
  const auto line = static_cast<int64_t>(128 / c10::elementSize(dtype));
  return (cols + line - 1) / line * line;
}

// Records a node with an edge for each tensor of `to`, on Node::forward(context, args, to).
template <class Node>
struct OperatorFunction : torch::autograd::Function<OperatorFunction<Node>> {
  static constexpr bool is_traceable = true;

  template <class Op>
  static auto record(const Op& args, const Op& to) {
    const auto with_edges = [&]<class... Member>(const Member&... x) {
      return OperatorFunction::apply(args, to, Field<Member>::flatten(x)...);
    };
    return std::apply(with_edges, tie_tensors(to));
  }

  template <class Op, class... Tensors>
  static auto forward(AutogradContext* context, const Op& args, const Op& to,
                      const Tensors&... tensors) {
    const at::AutoDispatchBelowADInplaceOrView below;
    SavedInputs::save(context, {tensors...});
    return Node::forward(context, args, to);
  }

  // Node::backward takes the outputs' gradients, or the only one, and gives those of the leading
  // tensors.
  static variable_list backward(AutogradContext* context, const variable_list& grad_outputs) {
    const SavedInputs inputs(context);
    variable_list grads;
    if constexpr (requires { Node::backward(context, inputs, grad_outputs); }) {
      grads = Node::backward(context, inputs, grad_outputs);
    } else {
      grads = Node::backward(context, inputs, grad_outputs[0]);
    }
    grads.resize(inputs.count());
    grads.insert(grads.begin(), 2, Tensor());
    return grads;
  }
};

// The operators below have check(); unfused(), in differentiable operators; and
// differentiate(to), where the tensors of `to` get the gradients.
template <class Op>
auto run_by_formula(const Op& args) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  args.check();
  return args.unfused();
}

template <class Op>
auto run_tracked(const Op& args, const Op& to) {
  if (has_tangent(args)) return run_by_formula(args);
  if (!tracks_gradient(args)) return call_below_autograd(args);
  args.check();
  return args.differentiate(to);
}

template <class Op>
auto run_with_autograd(const Op& args) {
  return run_tracked(args, args);
}

// torch.func refuses C++ autograd, and gets kTransformed.
template <class Op, auto kTransformed = run_by_formula<Op>>
void implement_with_formula(torch::Library& library) {
  implement_on_every_device<Op>(library);
  implement_packed<Op, run_with_autograd<Op>>(library, c10::DispatchKey::Autograd);
  implement_packed<Op, kTransformed>(library, c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
}

// A public operator that only calls such ones. torch.func would otherwise take it whole.
template <auto kFunction>
void define_composite(torch::Library& library, const std::string& name,
                      const std::string& signature) {
  using enum c10::DispatchKey;
  library.def((name + signature).c_str(), {at::Tag::pt2_compliant_tag});
  for (const c10::DispatchKey key : {CompositeImplicitAutograd, FuncTorchDynamicLayerFrontMode}) {
    library.impl(name.c_str(), torch::dispatch(key, TORCH_FN(kFunction)));
  }
}

// The fused backward passes are not differentiable, and is_grads_batched cannot batch them.
inline bool needs_formula(const Tensor& grad) {
  return c10::GradMode::is_enabled() || has_tangent(grad) ||
         grad.key_set().has(c10::DispatchKey::Batched);
}

// The gradients of formula(saved), where `saved` holds the leading inputs of a function. It gives
// a result for each of `upstream`, where those that are undefined do not count.
template <class Formula>
variable_list gradients_by_formula(variable_list saved, const SavedInputs& inputs,
                                   const variable_list& upstream, Formula formula) {
  const bool creates_graph = c10::GradMode::is_enabled();
  const c10::AutoGradMode enabled(true);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  variable_list wanted;
  for (size_t i = 0; i < saved.size(); ++i) {
    if (!inputs.needs_grad(i)) continue;
    if (!saved[i].requires_grad()) saved[i] = saved[i].detach().requires_grad_();
    // A view, so that no gradient flows on from one input to another that it was made from.
    wanted.push_back(saved[i] = saved[i].view_as(saved[i]));
  }
  variable_list grads(saved.size());
  if (wanted.empty()) return grads;
  const variable_list all = formula(saved);
  variable_list results, given;
  for (size_t i = 0; i < upstream.size(); ++i) {
    if (!upstream[i].defined() || !all[i].requires_grad()) continue;
    results.push_back(all[i]);
    given.push_back(upstream[i].to(all[i].scalar_type()));
  }
  if (results.empty()) return grads;
  const variable_list found = torch::autograd::grad(results, wanted, given, creates_graph,
                                                    creates_graph, /*allow_unused=*/true);
  for (size_t i = 0, next = 0; i < saved.size(); ++i) {
    if (inputs.needs_grad(i)) grads[i] = found[next++];
  }
  return grads;
}

template <class Formula>
variable_list gradients_by_formula(variable_list saved, const SavedInputs& inputs,
                                   const Tensor& grad, Formula formula) {
  return gradients_by_formula(std::move(saved), inputs, variable_list{grad},
                              [&](const variable_list& x) { return variable_list{formula(x)}; });
}

}  // namespace torch_ext::ops
