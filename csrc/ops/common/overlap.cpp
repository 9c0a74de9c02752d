#include "ops/common/overlap.h"

#include <algorithm>
#include <functional>
#include <map>

namespace torch_ext::ops {
namespace {

// Byte stride -> the largest index along it. Equal strides add up.
using Terms = std::map<int64_t, int64_t, std::greater<>>;

// Adds the terms that address every byte of the tensor; returns the offset of its last byte.
int64_t add_terms(const Tensor& tensor, Terms& terms) {
  int64_t last = tensor.element_size() - 1;
  terms[1] += last;
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    const int64_t stride = tensor.stride(d) * tensor.element_size();
    if (stride > 0) terms[stride] += tensor.size(d) - 1;
    last += stride * (tensor.size(d) - 1);
  }
  return last;
}

// Whether some choice of indices sums to `target`, where `reach` is the largest sum. Slices of one
// buffer take a few steps; a search that runs out of `budget` counts as an overlap.
bool can_sum_to(Terms::const_iterator term, Terms::const_iterator end, int64_t target,
                int64_t reach, int& budget) {
  if (term == end) return target == 0;
  const auto [stride, last_index] = *term;
  const int64_t rest = reach - stride * last_index;
  for (int64_t index = std::min(last_index, target / stride);
       index >= 0 && target - index * stride <= rest; --index) {
    if (--budget < 0) return true;
    if (can_sum_to(std::next(term), end, target - index * stride, rest, budget)) return true;
  }
  return false;
}

}  // namespace

// x + i == y + j, with j counted back from y's last byte, is one sum of non-negative terms.
bool overlaps(const Tensor& x, const Tensor& y) {
  if (x.numel() == 0 || y.numel() == 0 || x.device() != y.device()) return false;
  const auto address = [](const void* pointer) { return reinterpret_cast<intptr_t>(pointer); };
  const auto is_before = [&](const c10::Storage& first, const c10::Storage& second) {
    return address(first.data()) + static_cast<int64_t>(first.nbytes()) <= address(second.data());
  };
  if (is_before(x.storage(), y.storage()) || is_before(y.storage(), x.storage())) return false;
  Terms terms;
  const int64_t x_last = add_terms(x, terms);
  const int64_t y_last = add_terms(y, terms);
  const int64_t target = address(y.const_data_ptr()) + y_last - address(x.const_data_ptr());
  int budget = 1 << 20;
  return target >= 0 && can_sum_to(terms.begin(), terms.end(), target, x_last + y_last, budget);
}

bool overlaps_itself(const Tensor& tensor) {
  if (tensor.numel() == 0 || tensor.is_non_overlapping_and_dense()) return false;
  std::multimap<int64_t, int64_t> size_by_stride;
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    if (tensor.size(d) > 1) size_by_stride.emplace(tensor.stride(d), tensor.size(d));
  }
  int64_t last = 0;
  for (const auto& [stride, size] : size_by_stride) {
    if (stride <= last) return true;
    last += stride * (size - 1);
  }
  return false;
}

void check_no_self_overlap(const char* op, const Tensor& out) {
  TORCH_CHECK(!overlaps_itself(out), op, ": expected out to have distinct elements, got shape ",
              out.sizes(), " with overlapping strides ", out.strides());
}

void check_no_overlap(const char* op, const Tensor& out, Named input) {
  TORCH_CHECK(!overlaps(out, input.tensor), op, ": expected out to share no memory with ",
              input.name, ", but they overlap (out may only be c itself)");
}

bool is_same_view(const Tensor& out, const Tensor& x) {
  if (x.const_data_ptr() != out.const_data_ptr() || x.scalar_type() != out.scalar_type())
    return false;
  for (int64_t d = -out.dim(); d < 0; ++d) {
    if (out.size(d) == 1) continue;
    if (d < -x.dim() || x.size(d) != out.size(d) || x.stride(d) != out.stride(d)) return false;
  }
  return true;
}

}  // namespace torch_ext::ops
