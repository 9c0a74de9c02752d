// Holds SMs as NCCL does: with blocks whose shared memory leaves no room for a GEMM's.
#include <cstdint>

constexpr int kSharedBytes = 200 << 10;
// About a second, in case the flag is never set.
constexpr int kMostNaps = 1 << 20;

__global__ void hold_kernel(const volatile int* is_released) {
  for (int nap = 0; nap < kMostNaps && *is_released == 0; ++nap) __nanosleep(1000);
}

extern "C" int hold_sms(cudaStream_t stream, int64_t sms, const int* is_released) {
  cudaFuncSetAttribute(hold_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
  hold_kernel<<<sms, 32, kSharedBytes, stream>>>(is_released);
  return cudaGetLastError();
}
