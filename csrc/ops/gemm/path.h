// Which code multiplies.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

namespace torch_ext::ops {

// In the order of torch_ext._plan.
enum class Path : uint8_t { EpilogueOnly, Cublas, Hopper };

// For a product that is not empty. Only a build with CUDA defines it.
Path cuda_path(c10::Device device, c10::ScalarType operands);

inline bool runs_on_cublas(c10::Device device, c10::ScalarType operands) {
#ifdef TORCH_EXT_CUDA
  return device.is_cuda() && cuda_path(device, operands) == Path::Cublas;
#else
  return false;
#endif
}

}  // namespace torch_ext::ops
