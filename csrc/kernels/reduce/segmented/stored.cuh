// For a kernel that learns its values' type at run time, and so is compiled once for an operator.
#pragma once

#include "kernels/reduce/warp.cuh"

namespace torch_ext::reduce {

// Calls visit(Type<T>{}) for the stored type that is computed in V.
template <class V, class Visit>
TX_DEVICE void visit_stored(DType dtype, Visit visit) {
  if constexpr (std::is_same_v<V, float>) {
    if (dtype == DType::BFloat16) return visit(Type<__nv_bfloat16>{});
    if (dtype == DType::Half) return visit(Type<__half>{});
  } else if constexpr (std::is_same_v<V, int64_t>) {
    if (dtype == DType::Int32) return visit(Type<int32_t>{});
  }
  visit(Type<V>{});
}

}  // namespace torch_ext::reduce
