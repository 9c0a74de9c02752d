// What is slow to find out about a device, and so is kept.
#include <algorithm>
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

// A device's index is a signed byte in PyTorch.
template <class T>
using ByDevice = std::array<std::atomic<T>, 128>;

// All files are compiled for the same targets, so one empty kernel, whose launch bounds differ
// between them, tells whose code the driver runs.
__global__ void __launch_bounds__(static_cast<int>(kCompiled) * kWarpSize) probe_kernel() {}

}  // namespace

Target Context::target() const {
  static ByDevice<Target> known{};
  std::atomic<Target>& target = known.at(device_);
  if (target == Target{}) {
    cudaFuncAttributes attributes;
    check_cuda(cudaFuncGetAttributes(&attributes, probe_kernel));
    target = static_cast<Target>(attributes.maxThreadsPerBlock / kWarpSize);
  }
  return target;
}

int Context::gigabytes_per_second() const {
  static ByDevice<int> known{};
  std::atomic<int>& speed = known.at(device_);
  if (speed == 0) {
    int kilohertz = 0;
    check_cuda(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, device_));
    // Two transfers in each cycle.
    speed = std::max<int64_t>(int64_t{kilohertz} * properties_->memoryBusWidth / 4'000'000, 1);
  }
  return speed;
}

}  // namespace torch_ext
