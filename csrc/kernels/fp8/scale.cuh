// How the values of a block find their scale, and are rounded with it.
#pragma once

#include <cfloat>

#include "kernels/core/stream.cuh"
#include "kernels/fp8/recipe.h"

namespace torch_ext::fp8 {

// The largest magnitude in each place of a word of T. It passes over NaN, which then spoils no
// value but its own.
template <class T>
class Largest {
 public:
  static constexpr int kPlaces = sizeof(uint32_t) / sizeof(T);

  TX_DEVICE void add(uint32_t word) {
    // One instruction each, which leaves any sign.
    if constexpr (std::is_same_v<T, __half>) {
      asm("max.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(word_) : "r"(word));
    } else if constexpr (Float16<T>) {
      asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(word_) : "r"(word));
    } else {
      word_ = __float_as_uint(fmaxf(fabsf(__uint_as_float(word_)), fabsf(__uint_as_float(word))));
    }
  }

  TX_DEVICE void add(const Vector<T>& vector) {
    const uint4& words = vector.words[0];
    for (const uint32_t word : {words.x, words.y, words.z, words.w}) add(word);
  }

  // Over neighbouring lanes.
  template <int kLanes>
  TX_DEVICE Largest& over() {
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
      add(__shfl_xor_sync(kAllLanes, word_, distance));
    }
    return *this;
  }

  TX_DEVICE uint32_t word() const { return word_; }
  TX_DEVICE float at(int place) const { return fabsf(value_in(word_, place)); }
  TX_DEVICE float of_all() const { return fmaxf(at(0), at(kPlaces - 1)); }

  TX_DEVICE static float value_in(uint32_t word, int place) {
    return widen(Vector<T>{{{word}}})[place];
  }

 private:
  uint32_t word_ = 0;
};

// An infinite value gives an infinite scale, and so NaN.
struct BlockScale {
  float scale, inverse;

  // A division and a reciprocal, both correctly rounded. In this range they need none of the
  // branches of the usual ones, which would take longer than the rounding of 16 values.
  TX_DEVICE explicit BlockScale(float largest, float sign = 1) {
    const float guess = multiply(largest, 1 / kLargest);
    const float quotient = fmaf(fmaf(-kLargest, guess, largest), 1 / kLargest, guess);
    scale = fmaxf(largest <= FLT_MAX ? quotient : largest, FLT_MIN);
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(scale));
    inverse = multiply(fmaxf(fmaf(fmaf(-scale, inverse, 1), inverse, inverse), 0), sign);
    scale = multiply(scale, sign);
  }

  // To e4m3, four to a word.
  template <int kSize>
  TX_DEVICE Fragment<uint32_t, kSize / 4> rounded(const Fragment<float, kSize>& x) const {
    return make_fragment<kSize / 4>([&](int i) {
      const auto at = [&](int j) { return multiply(x[4 * i + j], inverse); };
      uint32_t bytes;
      asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
          "  cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
          : "=r"(bytes)
          : "f"(at(0)), "f"(at(1)), "f"(at(2)), "f"(at(3)));
      return bytes;
    });
  }
};

}  // namespace torch_ext::fp8
