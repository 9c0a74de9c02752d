// What the blocks share around their kernels: autocast, autograd and the unfused formulas.
//
// `Block` has Args, kName and these functions of Args: check; call, through the dispatcher;
// unfused, in differentiable operators; and differentiate, which also takes the Args whose tensors
// get the gradients. `autocast` casts the Args and returns those. `pack` makes Args of flat
// arguments.
#pragma once

#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include "ops/common/autograd.h"
#include "ops/common/packed.h"
#include "ops/gemm/autocast.h"

namespace torch_ext::ops {

// [..., N] as [rows, N], also when N is 0.
inline Tensor as_rows(const Tensor& x) {
  if (x.dim() == 2) return x;
  const c10::SymInt rows = c10::multiply_integers(x.sym_sizes().slice(0, x.dim() - 1));
  return x.reshape_symint({rows, x.sym_size(-1)});
}

// The length of a row that starts on a cache line.
inline c10::SymInt padded_to_lines(const c10::SymInt& cols, at::ScalarType dtype) {
  const auto line = static_cast<int64_t>(128 / c10::elementSize(dtype));
  return (cols + line - 1) / line * line;
}

// For a kernel that is made of other operators, whoever called it.
struct KernelGuard {
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
  at::AutoDispatchBelowADInplaceOrView below;
};

// Casts `operand`. `differentiated` starts as the same tensor, and stays only if it is fp32.
inline void autocast_pair(Tensor& operand, Tensor& differentiated) {
  if (!autocast_operand(operand, operand.device().type()).defined()) differentiated = operand;
}

// The fused backward passes are not differentiable, and is_grads_batched cannot batch them.
inline bool needs_formula(const Tensor& grad) {
  return c10::GradMode::is_enabled() || has_tangent(grad) ||
         grad.key_set().has(c10::DispatchKey::Batched);
}

// The gradients of formula(saved), where `saved` holds the leading inputs of a function.
template <class Formula>
variable_list gradients_by_formula(variable_list saved, const SavedInputs& inputs,
                                   const Tensor& grad, Formula formula) {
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
  const Tensor result = formula(saved);
  const variable_list found = torch::autograd::grad(
      {result}, wanted, {grad.to(result.scalar_type())}, creates_graph, creates_graph);
  for (size_t i = 0, next = 0; i < saved.size(); ++i) {
    if (inputs.needs_grad(i)) grads[i] = found[next++];
  }
  return grads;
}

// Private operators that only an autograd function calls.
inline void define_steps(torch::Library& library, std::initializer_list<std::string> schemas) {
  for (const std::string& schema : schemas) {
    library.def(schema.c_str(), {at::Tag::pt2_compliant_tag, at::Tag::flexible_layout});
    library.impl(schema.substr(0, schema.find('(')).c_str(),
                 torch::dispatch(c10::DispatchKey::Autograd,
                                 torch::autograd::autogradNotImplementedFallback()));
  }
}

template <class Block>
class BlockOperator {
 public:
  using Args = typename Block::Args;

  // The schemas of the operator, and of the private ones that its autograd calls.
  static void define(torch::Library& library, const char* schema,
                     std::initializer_list<std::string> steps) {
    library.def(schema, {at::Tag::pt2_compliant_tag, at::Tag::flexible_layout});
    define_steps(library, steps);
    using enum c10::DispatchKey;
    implement<autograd>(library, Autograd);
    implement<autocast>(library, AutocastCUDA);
    implement<autocast>(library, AutocastCPU);
    implement<transformed>(library, FuncTorchDynamicLayerFrontMode);
  }

  template <auto kKernel>
  static void implement(torch::Library& library, c10::DispatchKey key) {
    implement_packed<Block::pack, kKernel>(library, Block::kName, key);
  }

 private:
  static Tensor by_formula(const Args& args) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    Block::check(args);
    return Block::unfused(args);
  }

  static Tensor run(const Args& args, const Args& differentiated) {
    if (args.with_tensors([](const auto&... x) { return has_tangent(x...); })) {
      return by_formula(args);
    }
    if (args.with_tensors([](const auto&... x) { return tracks_gradient(x...); })) {
      Block::check(args);
      return Block::differentiate(args, differentiated);
    }
    const at::AutoDispatchBelowADInplaceOrView below;
    return Block::call(args);
  }

  static Tensor autograd(const Args& args) { return run(args, args); }

  static Tensor autocast(Args args) {
    const c10::impl::ExcludeDispatchKeyGuard once(c10::autocast_dispatch_keyset);
    const Args differentiated = casts(args) ? Block::autocast(args) : args;
    return run(args, differentiated);
  }

  // torch.func refuses C++ autograd. It comes before autocast, and would skip it.
  static Tensor transformed(Args args) {
    if (casts(args) && at::autocast::is_autocast_enabled(args.input.device().type())) {
      Block::autocast(args);
    }
    return by_formula(args);
  }

  // Else the checks have something to say.
  static bool casts(const Args& args) {
    const auto is_elsewhere = [&](const Tensor& x) { return x.device() != args.input.device(); };
    return !args.input.is_meta() &&
           !args.with_tensors([&](const auto&... x) { return any_tensor(is_elsewhere, x...); });
  }
};

}  // namespace torch_ext::ops
