// A register array and its arithmetic. Each step rounds explicitly, so the compiler cannot fuse
// it differently in two kernels that must give the same bits.
#pragma once

#include "kernels/core/numeric.cuh"

namespace torch_ext {

template <class T, int kSize>
struct Fragment {
  T values[kSize];

  TX_DEVICE T& operator[](int i) { return values[i]; }
  TX_DEVICE const T& operator[](int i) const { return values[i]; }
};

// The fragment of element(0), element(1), ...
template <int kSize, class Element>
TX_DEVICE auto make_fragment(Element element) {
  Fragment<decltype(element(0)), kSize> result;
#pragma unroll
  for (int i = 0; i < kSize; ++i) result[i] = element(i);
  return result;
}

// Registers cannot be indexed at run time, so a tree of branches turns an index into a constant.
template <int kFirst, int kEnd, class Visit>
TX_DEVICE void with_constant(int index, Visit visit) {
  if constexpr (kEnd - kFirst == 1) {
    visit(std::integral_constant<int, kFirst>{});
  } else if (index < (kFirst + kEnd) / 2) {
    with_constant<kFirst, (kFirst + kEnd) / 2>(index, visit);
  } else {
    with_constant<(kFirst + kEnd) / 2, kEnd>(index, visit);
  }
}

template <class To, class From, int kSize>
TX_DEVICE Fragment<To, kSize> convert_each(const Fragment<From, kSize>& x) {
  return make_fragment<kSize>([&](int i) { return convert<To>(x[i]); });
}

TX_DEVICE float multiply(float a, float b) { return __fmul_rn(a, b); }
TX_DEVICE double multiply(double a, double b) { return __dmul_rn(a, b); }

template <class T, int kSize>
TX_DEVICE Fragment<T, kSize> multiply_add(T a, const Fragment<T, kSize>& b,
                                          const Fragment<T, kSize>& c) {
  return make_fragment<kSize>([&](int i) { return fma(a, b[i], c[i]); });
}

template <class T, int kSize>
TX_DEVICE Fragment<T, kSize> add(const Fragment<T, kSize>& a, const Fragment<T, kSize>& b) {
  return make_fragment<kSize>([&](int i) { return a[i] + b[i]; });
}

}  // namespace torch_ext
