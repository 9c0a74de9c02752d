// Grouped products on PyTorch's grouped_mm, for GPUs without our kernel.
#include <ATen/ops/_grouped_mm.h>
#include <ATen/ops/empty.h>

#include "ops/products/grouped_cuda.h"
#include "ops/products/grouped_operator.h"

namespace torch_ext::ops {
namespace {

// With `by_columns`, as grouped_mm tells a layout: by the strides of the last two dimensions.
bool has_aligned_lines(const Tensor& x, bool by_columns) {
  const int64_t along = by_columns ? -2 : -1;
  const int64_t across = by_columns ? -1 : -2;
  const auto is_whole = [&](int64_t stride) {
    return stride * x.element_size() % kVectorBytes == 0;
  };
  return x.stride(along) == 1 && x.stride(across) >= x.size(along) && is_whole(x.stride(across)) &&
         (x.dim() == 2 || (x.stride(0) > 0 && is_whole(x.stride(0))));
}

// A group may start on any row, so the groups must cut the stored rows.
bool takes_operands(const Tensor& a, const Tensor& b, int64_t groups) {
  constexpr int64_t kMostGroups = 1023;
  const bool cuts_sum = b.dim() == 2;
  // Its kernel is known to fail on rows that lie 2^31 elements into a matrix.
  const int64_t pitch =
      cuts_sum ? std::max(a.stride(1), b.stride(0)) : std::max(a.stride(0), b.size(2));
  if (a.size(cuts_sum ? 1 : 0) * pitch > INT32_MAX) return false;
  return a.scalar_type() != at::kDouble && a.numel() > 0 && b.numel() > 0 &&
         groups <= kMostGroups && b.size(-1) * b.element_size() % kVectorBytes == 0 &&
         has_aligned_lines(a, cuts_sum) &&
         (has_aligned_lines(b, false) || (!cuts_sum && has_aligned_lines(b, true)));
}

// No address may decide which kernel runs, and so the bits.
Tensor on_a_vector(const Tensor& x) {
  if (is_aligned(x.const_data_ptr(), kVectorBytes)) return x;
  const Tensor copy = x.new_empty_strided(x.sizes(), x.strides());
  return copy.copy_(x);
}

}  // namespace

Tensor grouped_mm_cuda(const Tensor& a, const Tensor& b, const Tensor& any_offsets,
                       bool starts_at_0) {
  const int64_t count = any_offsets.size(0) - 1;
  const bool cuts_sum = b.dim() == 2;
  // Its first group starts at row 0. In a sum, one more must take the rows before ours.
  const int64_t extra = cuts_sum && !starts_at_0 ? 1 : 0;
  if (count == 0 || !takes_operands(a, b, count + extra)) return {};
  const Tensor offsets = any_offsets.contiguous();
  const gemm::Groups groups{{to_buffer(offsets)}, count, a.size(cuts_sum ? 1 : 0), cuts_sum};
  check_dimensions(a.size(0), b.size(-1), a.size(1));
  const CudaContext context(a);
  const Tensor checked = at::empty({count + 1}, offsets.options().dtype(at::kInt));
  gemm::narrow_offsets(groups, checked.mutable_data_ptr<int32_t>(), context);
  Tensor out = at::_grouped_mm(on_a_vector(a), on_a_vector(b), checked.slice(0, 1 - extra));
  if (extra > 0) out = out.slice(0, extra).clone();
  gemm::clear_ungrouped(groups, out.mutable_data_ptr(), out.stride(0) * out.element_size(),
                        context);
  return out;
}

}  // namespace torch_ext::ops
