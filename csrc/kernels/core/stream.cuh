// The fragment stream: load, convert and store, by vector where the memory allows it and by
// element at a ragged edge or under an odd stride.
#pragma once

#include "kernels/core/fragment.cuh"
#include "kernels/core/matrix.h"

namespace torch_ext {

template <class T>
inline constexpr int kVectorSize = kVectorBytes / sizeof(T);

template <int kBytes>
using Word = std::conditional_t<
    kBytes >= 16, uint4,
    std::conditional_t<kBytes == 8, uint2, std::conditional_t<kBytes == 4, uint32_t, uint16_t>>>;

// A fragment as the widest words that hold it. Values in flight are kept in this form, since a
// 16-bit element would take a whole register and a load of its own.
template <class T, int kSize = kVectorSize<T>>
struct Vector {
  static constexpr int kBytes = sizeof(T) * kSize;
  Word<kBytes> words[ceil_div(kBytes, kVectorBytes)];

  TX_DEVICE static Vector at(const T* first) { return *reinterpret_cast<const Vector*>(first); }

  TX_DEVICE static Vector of(const Fragment<T, kSize>& fragment) {
    Vector vector;
    memcpy(&vector, &fragment, kBytes);
    return vector;
  }

  TX_DEVICE Fragment<T, kSize> unpack() const {
    Fragment<T, kSize> fragment;
    memcpy(&fragment, this, kBytes);
    return fragment;
  }
};

// What a kernel computes in.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
using WideVector = Fragment<Wide<T>, kVectorSize<T>>;

// These two take 16-bit values in pairs, which halves the instructions.
template <class T>
TX_DEVICE auto widen(const Vector<T>& vector) {
  if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    uint32_t pairs[4];
    memcpy(pairs, &vector, sizeof(pairs));
    return make_fragment<8>([&](int i) {
      return __uint_as_float(i % 2 == 0 ? pairs[i / 2] << 16 : pairs[i / 2] & 0xffff0000U);
    });
  } else {
    return convert_each<Wide<T>>(vector.unpack());
  }
}

template <class T>
TX_DEVICE Vector<T> narrow(const WideVector<T>& x) {
  if constexpr (Float16<T>) {
    return {{{pack_pair<T>(x[0], x[1]), pack_pair<T>(x[2], x[3]), pack_pair<T>(x[4], x[5]),
              pack_pair<T>(x[6], x[7])}}};
  } else {
    return Vector<T>::of(x);
  }
}

template <int kSize, class T>
TX_DEVICE bool is_whole_vector(const T* first, int64_t stride, int count) {
  return stride == 1 && count >= kSize && is_aligned(first, alignof(Vector<T, kSize>));
}

template <int kSize, class T>
TX_DEVICE Fragment<T, kSize> load_vector(const T* first) {
  return Vector<T, kSize>::at(first).unpack();
}

template <class T, int kSize>
TX_DEVICE void store_vector(T* first, const Fragment<T, kSize>& fragment) {
  *reinterpret_cast<Vector<T, kSize>*>(first) = Vector<T, kSize>::of(fragment);
}

// pointer + step, in global memory. It is opaque to the compiler, which would otherwise rebuild
// each address of an unrolled loop from its index, in five instructions.
template <class T>
TX_DEVICE T* advance(T* pointer, int64_t step) {
  asm("add.s64 %0, %0, %1;" : "+l"(pointer) : "l"(step * sizeof(T)));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// In global memory, and in one instruction, which the compiler would not find.
template <class T>
TX_DEVICE T* row_address(T* corner, uint32_t row, uint32_t row_bytes) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(corner) : "r"(row), "r"(row_bytes));
  __builtin_assume(__isGlobal(corner));
  return corner;
}

// The first `count` elements at `stride`; the rest of the fragment is zero.
template <int kSize, class T>
TX_DEVICE Fragment<T, kSize> load_elements(const T* first, int64_t stride, int count) {
  return make_fragment<kSize>([&](int i) { return i < count ? first[i * stride] : T{}; });
}

template <int kSize, class T>
TX_DEVICE Fragment<T, kSize> load(const T* first, int64_t stride, int count) {
  if (is_whole_vector<kSize>(first, stride, count)) return load_vector<kSize>(first);
  return load_elements<kSize>(first, stride, count);
}

template <class T, int kSize>
TX_DEVICE void store(T* first, int64_t stride, int count, const Fragment<T, kSize>& fragment) {
  if (is_whole_vector<kSize>(first, stride, count)) return store_vector(first, fragment);
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    if (i < count) first[i * stride] = fragment[i];
  }
}

// Loads along a row of a matrix whose floating type is known only at run time.
template <class Compute, int kSize>
TX_DEVICE Fragment<Compute, kSize> load_as(const MatrixView& matrix, const Coord& index,
                                           int count) {
  const void* first = matrix.address(index);
  return visit_floating(matrix.dtype, [&]<class T>(Type<T>) {
    return convert_each<Compute>(
        load<kSize>(static_cast<const T*>(first), matrix.stride.col, count));
  });
}

template <class Compute, int kSize>
TX_DEVICE void store_as(const MatrixView& matrix, const Coord& index, int count,
                        const Fragment<Compute, kSize>& fragment) {
  void* first = matrix.address(index);
  visit_floating(matrix.dtype, [&]<class T>(Type<T>) {
    store(static_cast<T*>(first), matrix.stride.col, count, convert_each<T>(fragment));
  });
}

// Removes the lowest digit, in base `size`, from `index` and returns it.
TX_DEVICE int64_t pop_digit(int64_t& index, int64_t size) {
  const int64_t rest = index < size ? 0 : index / size;
  const int64_t digit = index - rest * size;
  index = rest;
  return digit;
}

TX_DEVICE void prefetch_to_l2(const void* pointer) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer) : "memory");
}

template <class Compute>
TX_DEVICE Compute load_scalar(const void* pointer, DType dtype) {
  return visit_floating(
      dtype, [&]<class T>(Type<T>) { return convert<Compute>(*static_cast<const T*>(pointer)); });
}

}  // namespace torch_ext
