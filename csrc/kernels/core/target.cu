// Finds the target whose code the driver runs. All files are compiled for the same targets, so one
// empty kernel, whose launch bounds differ between them, answers for every kernel.
#include <array>
#include <atomic>

#include "kernels/core/context.h"

namespace torch_ext {
namespace {

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
constexpr Target kCompiled = Target::Wgmma;
#elif __CUDA_ARCH__ >= 900
constexpr Target kCompiled = Target::Clusters;
#else
constexpr Target kCompiled = Target::Portable;
#endif

__global__ void __launch_bounds__(static_cast<int>(kCompiled) * kWarpSize) probe_kernel() {}

}  // namespace

Target Context::target() const {
  // A device's index is a signed byte in PyTorch.
  static std::array<std::atomic<Target>, 128> known{};
  std::atomic<Target>& target = known.at(device_);
  if (target == Target{}) {
    cudaFuncAttributes attributes;
    check_cuda(cudaFuncGetAttributes(&attributes, probe_kernel));
    target = static_cast<Target>(attributes.maxThreadsPerBlock / kWarpSize);
  }
  return target;
}

}  // namespace torch_ext
