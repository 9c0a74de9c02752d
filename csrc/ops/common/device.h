// The one query of what a device can do.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

namespace torch_ext::ops {

// What is compiled only with CUDA may be named in a branch on this.
#ifdef TORCH_EXT_CUDA
inline constexpr bool kHasCuda = true;
#else
inline constexpr bool kHasCuda = false;
#endif

enum class Ability : uint8_t {
  // Our kernels at all, and so an epilogue as a pass.
  Run,
  // Products on the Hopper kernel, grouped ones too. Else they are cuBLAS's.
  Multiply,
  // That kernel also runs the blocks' epilogues, gathers rows and takes segments.
  Fuse,
  Fp8,
  // PyTorch's grouped_mm is one kernel, and no loop that waits for the GPU.
  GroupedMm,
};

bool cuda_can(c10::Device device, Ability ability, c10::ScalarType operands);

// With our CUDA kernels, so never on another kind of device. It heeds a forced route.
inline bool can(c10::Device device, Ability ability,
                c10::ScalarType operands = c10::ScalarType::BFloat16) {
  if constexpr (kHasCuda) return device.is_cuda() && cuda_can(device, ability, operands);
  return false;
}

}  // namespace torch_ext::ops
