// What the blocks share around their kernels: autocast, autograd and the unfused formulas.
//
// `Block` has Args, kName and these functions of Args: check; call, through the dispatcher;
// unfused, in differentiable operators; and differentiate, which also takes the Args whose tensors
// get the gradients. `autocast` casts the Args and returns those. `pack` makes Args of flat
// arguments.
#pragma once

#include "ops/common/packed.h"
#include "ops/common/steps.h"
#include "ops/products/autocast.h"

namespace torch_ext::ops {

// Casts `operand`. `differentiated` starts as the same tensor, and stays only if it is fp32.
inline void autocast_pair(Tensor& operand, Tensor& differentiated) {
  if (!autocast_operand(operand, operand.device().type()).defined()) differentiated = operand;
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
