#pragma once

#include "kernels/core/stream.cuh"

namespace torch_ext::gemm::light {

// Calls visit(pointer to the result at `index`), for operands of type T.
template <class T, class Visit>
TX_DEVICE void with_result_at(const MatrixView& out, const Coord& index, Visit visit) {
  const int64_t offset = index.dot(out.stride);
  if (!std::is_same_v<T, float> && out.dtype == DType::Float)
    return visit(static_cast<float*>(out.data) + offset);
  visit(static_cast<T*>(out.data) + offset);
}

}  // namespace torch_ext::gemm::light
