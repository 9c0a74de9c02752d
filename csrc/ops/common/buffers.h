// From a contiguous tensor to the kernels' view of it, on any device.
#pragma once

#include "kernels/core/matrix.h"
#include "ops/common/checks.h"

namespace torch_ext::ops {

inline DType to_dtype(at::ScalarType dtype) {
  switch (dtype) {
    case at::kHalf:
      return DType::Half;
    case at::kBFloat16:
      return DType::BFloat16;
    case at::kFloat:
      return DType::Float;
    case at::kDouble:
      return DType::Double;
    case at::kInt:
      return DType::Int32;
    case at::kLong:
      return DType::Int64;
    case at::kFloat8_e4m3fn:
      return DType::Fp8E4M3;
    case at::kFloat8_e5m2:
      return DType::Fp8E5M2;
    default:
      TORCH_INTERNAL_ASSERT(false, "unchecked dtype ", dtype);
  }
}

inline Buffer to_buffer(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {const_cast<void*>(tensor.const_data_ptr()), to_dtype(tensor.scalar_type())};
}

}  // namespace torch_ext::ops
