// Host and device basics that every kernel header needs.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define TX_HOST_DEVICE __host__ __device__ __forceinline__
#define TX_DEVICE __device__ __forceinline__
#else
#define TX_HOST_DEVICE inline
// For formulas that the host runs on types of its own.
#define TX_DEVICE inline
#endif

namespace torch_ext {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xffffffffU;
// The widest load or store of one thread, and the alignment that TMA asks for.
inline constexpr int kVectorBytes = 16;

enum class DType { Half, BFloat16, Float, Double, Int32, Int64, Fp8E4M3, Fp8E5M2 };

TX_HOST_DEVICE constexpr bool is_fp8(DType dtype) { return dtype >= DType::Fp8E4M3; }

TX_HOST_DEVICE constexpr int size_of(DType dtype) {
  // A hexadecimal digit for each, the first one last: kernels ask at run time.
  return 0x11848422 >> 4 * static_cast<int>(dtype) & 0xf;
}

template <class T, class U>
TX_HOST_DEVICE constexpr T ceil_div(T value, U divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T, class U>
TX_HOST_DEVICE constexpr T round_up(T value, U multiple) {
  return ceil_div(value, multiple) * multiple;
}

TX_HOST_DEVICE bool is_aligned(const void* pointer, int bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

#ifdef __CUDACC__
TX_DEVICE int lane_id() { return threadIdx.x % kWarpSize; }
TX_DEVICE int from_lane_0(int value) { return __shfl_sync(kAllLanes, value, 0); }
// The same value, which the compiler can then neither derive again nor move.
TX_DEVICE int opaque(int value) { return __shfl_sync(kAllLanes, value, lane_id()); }
#endif

// Names a type in a call to a generic lambda.
template <class T>
struct Type {
  using type = T;
};

}  // namespace torch_ext
