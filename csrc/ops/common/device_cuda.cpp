#include "kernels/gemm/route.h"
#include "ops/common/device.h"
#include "ops/common/forced.h"
#include "ops/common/matrix_cuda.h"

namespace torch_ext::ops {

bool cuda_can(c10::Device device, Ability ability, c10::ScalarType operands) {
  if (!device.has_index()) device.set_index(c10::cuda::current_device());
  const int major = at::cuda::getDeviceProperties(device.index())->major;
  // Not even the kernel that tells the target runs there.
  if (major < kOldestCapability) return false;
  const auto multiplies = [&](c10::ScalarType dtype) {
    return gemm::path_for(to_dtype(dtype), allows_tf32(dtype), forced_route(),
                          CudaContext(device, 0)) == gemm::Path::Hopper;
  };
  switch (ability) {
    case Ability::Run:
      return true;
    case Ability::Multiply:
      return multiplies(operands);
    case Ability::Fuse:
      return c10::elementSize(operands) == 2 && multiplies(operands);
    case Ability::Fp8:
      return multiplies(c10::ScalarType::Float8_e4m3fn);
    default:
      return operands == c10::ScalarType::BFloat16 && (major == 9 || major == 10);
  }
}

}  // namespace torch_ext::ops
