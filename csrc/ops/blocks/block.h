// What the blocks share around their kernels: autocast, autograd and the unfused formulas.
//
// A block is an operator with a formula, as in steps.h. It also has autocast(), which casts its
// tensors and returns those that get the gradients.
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
  static auto autocast(Block args) {
    const c10::impl::ExcludeDispatchKeyGuard once(c10::autocast_dispatch_keyset);
    const Block to = casts(args) ? args.autocast() : args;
    return run_tracked(args, to);
  }

  // torch.func comes before autocast, and would skip it.
  static auto transformed(Block args) {
    if (casts(args) && at::autocast::is_autocast_enabled(args.input.device().type()))
      args.autocast();
    return run_by_formula(args);
  }

  // Else the checks have something to say.
  static bool casts(const Block& args) {
    const auto is_elsewhere = [&](const Tensor& x) { return x.device() != args.input.device(); };
    return !args.input.is_meta() && !any_tensor(is_elsewhere, args);
  }

 public:
  static void define(torch::Library& library, const std::string& positional,
                     const std::string& keywords, const char* results = "Tensor") {
    define_operator(library,
                    c10::str(Block::kName, "(", positional, ", *, ", keywords, ") -> ", results));
    implement_with_formula<Block, transformed>(library);
    using enum c10::DispatchKey;
    implement_packed<Block, autocast>(library, AutocastCUDA);
    implement_packed<Block, autocast>(library, AutocastCPU);
  }
};

}  // namespace torch_ext::ops
