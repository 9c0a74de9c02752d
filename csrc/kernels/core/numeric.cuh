// The device types behind DType, and conversion between them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "kernels/core/common.h"

namespace torch_ext {

template <class T>
concept Float16 = std::is_same_v<T, __half> || std::is_same_v<T, __nv_bfloat16>;

// The type that a floating DType names.
template <DType kType>
using TypeOf = std::conditional_t<
    kType == DType::Half, __half,
    std::conditional_t<kType == DType::BFloat16, __nv_bfloat16,
                       std::conditional_t<kType == DType::Float, float, double>>>;

template <class To, class From>
TX_DEVICE To convert(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (std::is_same_v<From, __half>) {
    return convert<To>(__half2float(value));
  } else if constexpr (std::is_same_v<From, __nv_bfloat16>) {
    return convert<To>(__bfloat162float(value));
  } else if constexpr (std::is_same_v<To, __half>) {
    return sizeof(From) == 8 ? __double2half(value) : __float2half(value);
  } else if constexpr (std::is_same_v<To, __nv_bfloat16>) {
    return sizeof(From) == 8 ? __double2bfloat16(value) : __float2bfloat16(value);
  } else {
    return static_cast<To>(value);
  }
}

// Two roundings in one instruction.
template <Float16 T>
TX_DEVICE uint32_t pack_pair(float low, float high) {
  uint32_t bits;
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  }
  return bits;
}

// Calls visitor(Type<T>{}) for the T that a floating `dtype` names.
#pragma nv_exec_check_disable
template <class Visitor>
TX_HOST_DEVICE auto visit_floating(DType dtype, Visitor&& visitor) {
  if (dtype == DType::BFloat16) return visitor(Type<__nv_bfloat16>{});
  if (dtype == DType::Float) return visitor(Type<float>{});
  if (dtype == DType::Half) return visitor(Type<__half>{});
  return visitor(Type<double>{});
}

}  // namespace torch_ext
