// Warpgroup matrix multiply-add, and the register hand-over that makes room for it (sm_90a).
#pragma once

#include "kernels/core/fragment.cuh"

namespace torch_ext::ptx {

template <int kRegisters>
TX_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
TX_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

TX_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

TX_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
TX_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of an accumulator across the wait for its wgmma.
template <int kSize>
TX_DEVICE void pin_registers(Fragment<float, kSize>& d) {
#pragma unroll
  for (int i = 0; i < kSize; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

// Keeps the computation of a register operand ahead of the fence before its wgmma.
template <int kSize>
TX_DEVICE void pin_registers(Fragment<uint32_t, kSize>& a) {
#pragma unroll
  for (int i = 0; i < kSize; ++i) asm volatile("" : "+r"(a[i])::"memory");
}

// A shared-memory operand under the 128-byte swizzle, in groups of eight 128-byte rows.
// `box_bytes` separates the 64-element boxes of an M- or N-major operand.
TX_DEVICE uint64_t wgmma_descriptor(uint32_t address, uint32_t box_bytes) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kGroupStride = uint64_t{1024 >> 4} << 32;
  return kSwizzle128 | kGroupStride | (box_bytes >> 4 << 16) | (address & 0x3ffff) >> 4;
}

// A K-major operand without a swizzle, in dense blocks of 8 rows by 16 bytes.
TX_DEVICE uint64_t wgmma_plain_descriptor(uint32_t address, uint32_t k_stride,
                                          uint32_t row_stride) {
  return uint64_t{row_stride >> 4} << 32 | (k_stride >> 4 << 16) | (address & 0x3ffff) >> 4;
}

// The address is in the low word, and never carries out of it.
TX_DEVICE uint64_t advance_descriptor(uint64_t descriptor, uint32_t bytes) {
  return (descriptor & ~uint64_t{0xffffffff}) | (static_cast<uint32_t>(descriptor) + (bytes >> 4));
}

// The kinds of two FP8 operands.
template <DType kA, DType kB>
struct Fp8Kinds {};

// Inline assembly takes neither arrays nor packs, so each width spells out its registers.
// clang-format off
#define TX_D8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                 "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define TX_OPERANDS_16 TX_D8(0)
#define TX_OPERANDS_32 TX_OPERANDS_16, TX_D8(8)
#define TX_OPERANDS_48 TX_OPERANDS_32, TX_D8(16)
#define TX_OPERANDS_64 TX_OPERANDS_48, TX_D8(24)
#define TX_OPERANDS_80 TX_OPERANDS_64, TX_D8(32)
#define TX_OPERANDS_96 TX_OPERANDS_80, TX_D8(40)
#define TX_OPERANDS_112 TX_OPERANDS_96, TX_D8(48)
#define TX_OPERANDS_128 TX_OPERANDS_112, TX_D8(56)
#define TX_OPERANDS_144 TX_OPERANDS_128, TX_D8(64)
#define TX_OPERANDS_160 TX_OPERANDS_144, TX_D8(72)
#define TX_OPERANDS_176 TX_OPERANDS_160, TX_D8(80)
#define TX_OPERANDS_192 TX_OPERANDS_176, TX_D8(88)
#define TX_OPERANDS_208 TX_OPERANDS_192, TX_D8(96)
#define TX_OPERANDS_224 TX_OPERANDS_208, TX_D8(104)
#define TX_OPERANDS_240 TX_OPERANDS_224, TX_D8(112)
#define TX_OPERANDS_256 TX_OPERANDS_240, TX_D8(120)
#define TX_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define TX_NAMES_32 TX_NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define TX_NAMES_48 TX_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define TX_NAMES_64 TX_NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define TX_NAMES_80 TX_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define TX_NAMES_96 TX_NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define TX_NAMES_112 TX_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define TX_NAMES_128 TX_NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define TX_NAMES_144 TX_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define TX_NAMES_160 TX_NAMES_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define TX_NAMES_176 TX_NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define TX_NAMES_192 TX_NAMES_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define TX_NAMES_208 TX_NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define TX_NAMES_224 TX_NAMES_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define TX_NAMES_240 TX_NAMES_224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define TX_NAMES_256 TX_NAMES_240 ",%120,%121,%122,%123,%124,%125,%126,%127"

// i0 to i6 are the inputs' asm numbers, and the first input says whether to accumulate.
#define TX_WGMMA(n, kind, i0, operands, ...)                                                  \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #i0 ", 0;"                                  \
               "wgmma.mma_async.sync.aligned.m64n" #n kind "{" TX_NAMES_##n "}," operands ";}" \
               : TX_OPERANDS_##n : "r"(int{accumulate}), __VA_ARGS__)

#define TX_WGMMA_16_BITS(n, kind, i0, i1, i2, i3, i4)                                         \
  TX_WGMMA(n, kind, i0, "%" #i1 ", %" #i2 ", p, 1, 1, %" #i3 ", %" #i4,                       \
           "l"(a), "l"(b), "n"(int{!kAKMajor}), "n"(int{!kBKMajor}))

#define TX_WGMMA_K_MAJOR(n, kind, i0, i1, i2)                                                 \
  TX_WGMMA(n, kind, i0, "%" #i1 ", %" #i2 ", p, 1, 1", "l"(a), "l"(b))

#define TX_WGMMA_REGISTERS(n, kind, layout, i0, i1, i2, i3, i4, i5)                           \
  TX_WGMMA(n, kind, i0,                                                                       \
           "{%" #i1 ", %" #i2 ", %" #i3 ", %" #i4 "}, %" #i5 ", p, 1, 1" layout,              \
           "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{!kBKMajor}))

#define TX_DEFINE_WGMMA(n, i0, i1, i2, i3, i4, i5, i6)                                        \
  template <class T, bool kAKMajor, bool kBKMajor>                                            \
  TX_DEVICE void wgmma(Fragment<float, n / 2>& d, uint64_t a, uint64_t b, bool accumulate) {  \
    if constexpr (std::is_same_v<T, __half>) {                                                \
      TX_WGMMA_16_BITS(n, "k16.f32.f16.f16", i0, i1, i2, i3, i4);                             \
    } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {                                  \
      TX_WGMMA_16_BITS(n, "k16.f32.bf16.bf16", i0, i1, i2, i3, i4);                           \
    } else {                                                                                  \
      static_assert(kAKMajor && kBKMajor);                                                    \
      TX_WGMMA_K_MAJOR(n, "k8.f32.tf32.tf32", i0, i1, i2);                                    \
    }                                                                                         \
  }                                                                                           \
  template <DType kA, DType kB>                                                               \
  TX_DEVICE void wgmma(Fp8Kinds<kA, kB>, Fragment<float, n / 2>& d, uint64_t a, uint64_t b,   \
                       bool accumulate) {                                                     \
    if constexpr (kA == DType::Fp8E4M3 && kB == DType::Fp8E4M3) {                             \
      TX_WGMMA_K_MAJOR(n, "k32.f32.e4m3.e4m3", i0, i1, i2);                                   \
    } else if constexpr (kA == DType::Fp8E4M3) {                                              \
      TX_WGMMA_K_MAJOR(n, "k32.f32.e4m3.e5m2", i0, i1, i2);                                   \
    } else if constexpr (kB == DType::Fp8E4M3) {                                              \
      TX_WGMMA_K_MAJOR(n, "k32.f32.e5m2.e4m3", i0, i1, i2);                                   \
    } else {                                                                                  \
      TX_WGMMA_K_MAJOR(n, "k32.f32.e5m2.e5m2", i0, i1, i2);                                   \
    }                                                                                         \
  }                                                                                           \
  template <class T, bool kBKMajor = true>                                                    \
  TX_DEVICE void wgmma(Fragment<float, n / 2>& d, const Fragment<uint32_t, 4>& a, uint64_t b, \
                       bool accumulate) {                                                     \
    if constexpr (std::is_same_v<T, __half>) {                                                \
      TX_WGMMA_REGISTERS(n, "k16.f32.f16.f16", ", %" #i6, i0, i1, i2, i3, i4, i5);            \
    } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {                                  \
      TX_WGMMA_REGISTERS(n, "k16.f32.bf16.bf16", ", %" #i6, i0, i1, i2, i3, i4, i5);          \
    } else {                                                                                  \
      static_assert(std::is_same_v<T, float> && kBKMajor);                                    \
      TX_WGMMA_REGISTERS(n, "k8.f32.tf32.tf32", "", i0, i1, i2, i3, i4, i5);                  \
    }                                                                                         \
  }

// d[64, n] = a * b + (accumulate ? d : 0), over 32 bytes of k. A float T means tf32. The last
// form takes a from registers.
TX_DEFINE_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
TX_DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
TX_DEFINE_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
TX_DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
TX_DEFINE_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
TX_DEFINE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
TX_DEFINE_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
TX_DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
TX_DEFINE_WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
TX_DEFINE_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
TX_DEFINE_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
TX_DEFINE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
TX_DEFINE_WGMMA(208, 104, 105, 106, 107, 108, 109, 110)
TX_DEFINE_WGMMA(224, 112, 113, 114, 115, 116, 117, 118)
TX_DEFINE_WGMMA(240, 120, 121, 122, 123, 124, 125, 126)
TX_DEFINE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

}  // namespace torch_ext::ptx
