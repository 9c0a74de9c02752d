// What the blocks share around their kernels: autocast, autograd and the unfused formulas.
//
// A block is an operator of arguments.h. It also has check(); unfused(), in differentiable
// operators; differentiate(to), where the tensors of `to` get the gradients; and autocast(), which
// casts its tensors and returns such a `to`.
#pragma once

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
  static void define(torch::Library& library, const std::string& positional,
                     const std::string& keywords) {
    define_operator(library,
                    c10::str(Block::kName, "(", positional, ", *, ", keywords, ") -> Tensor"));
    implement_on_every_device<Block>(library);
    using enum c10::DispatchKey;
    implement_packed<Block, autograd>(library, Autograd);
    implement_packed<Block, autocast>(library, AutocastCUDA);
    implement_packed<Block, autocast>(library, AutocastCPU);
    implement_packed<Block, transformed>(library, FuncTorchDynamicLayerFrontMode);
  }

 private:
  static Tensor by_formula(const Block& args) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    args.check();
    return args.unfused();
  }

  static Tensor run(const Block& args, const Block& to) {
    if (has_tangent(args)) return by_formula(args);
    if (tracks_gradient(args)) {
      args.check();
      return args.differentiate(to);
    }
    return call_below_autograd(args);
  }

  static Tensor autograd(const Block& args) { return run(args, args); }

  static Tensor autocast(Block args) {
    const c10::impl::ExcludeDispatchKeyGuard once(c10::autocast_dispatch_keyset);
    const Block to = casts(args) ? args.autocast() : args;
    return run(args, to);
  }

  // torch.func refuses C++ autograd. It comes before autocast, and would skip it.
  static Tensor transformed(Block args) {
    if (casts(args) && at::autocast::is_autocast_enabled(args.input.device().type()))
      args.autocast();
    return by_formula(args);
  }

  // Else the checks have something to say.
  static bool casts(const Block& args) {
    const auto is_elsewhere = [&](const Tensor& x) { return x.device() != args.input.device(); };
    return !args.input.is_meta() && !any_tensor(is_elsewhere, args);
  }
};

}  // namespace torch_ext::ops
