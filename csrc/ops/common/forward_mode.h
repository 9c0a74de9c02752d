// Forward-mode AD. The operators' C++ autograd has none, so a call with a tangent takes the
// differentiable formulas that the Python package registers for torch.func.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "ops/common/checks.h"

namespace torch_ext::ops {

template <class Result, class... Args>
Result call_with_tangents(const c10::TypedOperatorHandle<Result(Args...)>& op,
                          std::type_identity_t<Args>... args) {
  constexpr auto kFormulas = c10::DispatchKey::FuncTorchDynamicLayerFrontMode;
  TORCH_CHECK(op.hasKernelForDispatchKey(kFormulas), op.operator_name().name,
              ": forward-mode AD needs the Python package torch_ext to be imported");
  return op.redispatch(c10::DispatchKeySet(kFormulas), std::forward<Args>(args)...);
}

}  // namespace torch_ext::ops
