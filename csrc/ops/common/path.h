// Which code multiplies.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include "kernels/gemm/plan.h"

namespace torch_ext::ops {

using gemm::Path;

// For a product that is not empty. Only a build with CUDA defines it.
Path cuda_path(c10::Device device, c10::ScalarType operands);

inline bool runs_on_cublas(c10::Device device, c10::ScalarType operands) {
#ifdef TORCH_EXT_CUDA
  return device.is_cuda() && cuda_path(device, operands) == Path::Cublas;
#else
  return false;
#endif
}

inline bool has_fp8_kernels(c10::Device device) {
  return cuda_path(device, c10::ScalarType::Float8_e4m3fn) == Path::Hopper;
}

}  // namespace torch_ext::ops
