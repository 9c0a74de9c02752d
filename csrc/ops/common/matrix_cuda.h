// What every kernel of matrices takes from PyTorch's settings and tensors.
#pragma once

#include <ATen/Context.h>

#include "kernels/gemm/problem.h"
#include "ops/common/cuda.h"

namespace torch_ext::ops {

inline bool allows_tf32(at::ScalarType dtype) {
  return dtype == at::kFloat &&
         at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
             at::Float32Precision::TF32;
}

inline void check_dimensions(int64_t m, int64_t n, int64_t k) {
  TORCH_CHECK(std::max({m, n, k}) <= gemm::kMaxDimension, "gemm: expected M, N and K of at most ",
              gemm::kMaxDimension, ", got ", m, ", ", n, " and ", k);
}

// Of a matrix, or of a vector that each row repeats. An undefined tensor gives an absent view.
inline MatrixView matrix_view(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {const_cast<void*>(tensor.const_data_ptr()),
          to_dtype(tensor.scalar_type()),
          {.row = broadcast_stride(tensor, -2), .col = broadcast_stride(tensor, -1)}};
}

// The same with a batch, along `inner`.
inline MatrixView batch_view(const Tensor& x) {
  MatrixView view = matrix_view(x);
  view.stride.inner = broadcast_stride(x, -3);
  return view;
}

}  // namespace torch_ext::ops
