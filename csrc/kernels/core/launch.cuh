// Kernel launch with programmatic dependent launch: a kernel starts, and sets itself up, while
// the one before it on the stream drains.
#pragma once

#include <algorithm>
#include <atomic>
#include <cassert>
#include <climits>

#include "kernels/core/context.h"

// Unlike assert, this stays under NDEBUG.
#define TX_DEVICE_CHECK(condition, message) \
  ((condition) ? void() : __assert_fail("torch_ext: " message, __FILE__, __LINE__, __func__))

namespace torch_ext {

// Every kernel calls this before it reads or writes global memory. Kernel pointers are never
// `__restrict__`, as that lets the compiler move loads above the wait.
TX_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

struct LaunchShape {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster_size = 1;
};

// Before the launch of a kernel that may take more than 48 KiB.
template <auto kKernel>
void allow_shared_memory(int bytes, const Context& context) {
  static std::atomic<uint64_t> prepared_devices = 0;
  const uint64_t device_bit = context.device() < 64 ? uint64_t{1} << context.device() : 0;
  if ((prepared_devices & device_bit) != 0) return;
  check_cuda(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  prepared_devices |= device_bit;
}

template <class Params>
void launch(void (*kernel)(Params), const LaunchShape& shape, const Params& params,
            const Context& context) {
  if (shape.blocks > INT_MAX) {
    throw std::length_error("torch_ext: the call needs more than 2^31 - 1 thread blocks");
  }
  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(shape.blocks);
  config.blockDim = dim3(shape.threads);
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = context.stream();
  config.attrs = attributes;
  if (context.target() >= Target::Clusters && !context.leaves_sms()) {
    // A kernel that starts early would wait on the very SMs that are to stay free.
    cudaLaunchAttribute& overlap = attributes[config.numAttrs++];
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster_size > 1) {
    cudaLaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {static_cast<unsigned>(shape.cluster_size), 1, 1};
  }
  check_cuda(cudaLaunchKernelEx(&config, kernel, params));
}

}  // namespace torch_ext
