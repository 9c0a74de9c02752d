#pragma once

#include "kernels/gemm/plan.h"

namespace torch_ext::gemm {

// kChoose(key), where `shape` is most of the key. A model repeats a few dozen shapes, and planning
// one costs more than a launch.
template <auto kChoose, class Key>
auto cached(const Key& key, const Shape& shape) {
  constexpr size_t kSlotsLog2 = 9;
  thread_local std::vector<std::pair<Key, decltype(kChoose(key))>> cache(size_t{1} << kSlotsLog2);
  uint64_t hash = 2 * uint64_t{shape.a.k_major} + uint64_t{shape.b.k_major} +
                  4 * uint64_t{shape.smooth_activation} + 8 * uint64_t{shape.keeps_operands} +
                  16 * static_cast<uint64_t>(shape.math);
  for (const int64_t size :
       {shape.batch, shape.m, shape.n, shape.k, int64_t{shape.out_bytes + 8 * shape.c_bytes}}) {
    hash = (hash + size) * 0x9e3779b97f4a7c15;
  }
  auto& [known, plan] = cache[hash >> (64 - kSlotsLog2)];
  if (known != key) {
    plan = kChoose(key);
    known = key;
  }
  return plan;
}

}  // namespace torch_ext::gemm
