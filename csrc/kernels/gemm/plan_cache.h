#pragma once

#include <unordered_map>

#include "kernels/gemm/plan.h"

namespace torch_ext::gemm {

// kChoose(key), where `shape` is most of the key. A model repeats a few dozen shapes, and planning
// one costs more than a launch.
template <auto kChoose, class Key>
auto cached(const Key& key, const Shape& shape) {
  constexpr size_t kMostEntries = 4096;
  thread_local std::unordered_multimap<uint64_t, std::pair<Key, decltype(kChoose(key))>> cache;
  uint64_t hash = 2 * uint64_t{shape.a.k_major} + uint64_t{shape.b.k_major} +
                  4 * uint64_t{shape.smooth_activation} + 8 * uint64_t{shape.keeps_operands} +
                  16 * static_cast<uint64_t>(shape.math);
  for (const int64_t size :
       {shape.batch, shape.m, shape.n, shape.k, int64_t{shape.out_bytes + 8 * shape.c_bytes}}) {
    hash = (hash + size) * 0x9e3779b97f4a7c15;
  }
  for (auto [entry, end] = cache.equal_range(hash); entry != end; ++entry) {
    if (entry->second.first == key) return entry->second.second;
  }
  const auto plan = kChoose(key);
  if (cache.size() == kMostEntries) cache.clear();
  cache.emplace(hash, std::pair(key, plan));
  return plan;
}

}  // namespace torch_ext::gemm
