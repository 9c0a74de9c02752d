// Segments as a device gets them.
#pragma once

#include <ATen/ops/empty.h>

#include "kernels/reduce/indices.h"
#include "ops/reduce/checks.h"

namespace torch_ext::ops {

// Segments along the rows of a contiguous [outer, rows, width].
struct SegmentLayout {
  Tensor offsets;
  Tensor ends;  // May be undefined.
  int64_t dim, outer, rows, width;

  // `by_row` is any tensor with the rows along `dim`.
  SegmentLayout(const Tensor& by_row, int64_t dim, const Tensor& offsets,
                const OptionalTensor& ends)
      : offsets(offsets.contiguous()),
        ends(given(ends) ? ends->contiguous() : Tensor()),
        dim(dim),
        outer(c10::multiply_integers(by_row.sizes().slice(0, dim))),
        rows(by_row.size(dim)),
        width(c10::multiply_integers(by_row.sizes().slice(dim + 1))) {}

  int64_t count() const { return offsets.size(0) - (ends.defined() ? 0 : 1); }
};

// The arrays of a reduce::CoverIndex. Without ends there are none.
class Cover {
 public:
  Cover() = default;
  explicit Cover(const SegmentLayout& layout);
  explicit Cover(std::array<Tensor, 4> arrays) : arrays_(std::move(arrays)) {}
  reduce::CoverIndex view() const;

 private:
  std::array<Tensor, 4> arrays_;
};

// 0 and the running sums.
void offsets_from_lengths(const Tensor& lengths, const Tensor& offsets);

inline Tensor empty_with_size(const Tensor& like, int64_t dim, const c10::SymInt& size,
                              at::ScalarType dtype) {
  c10::SymDimVector shape(like.sym_sizes());
  shape[dim] = size;
  return at::empty_symint(shape, like.options().dtype(dtype));
}

// The kernels add in another order where they cannot load whole vectors. An address must not
// decide that, so such a tensor is copied.
inline Tensor on_vector_boundary(const Tensor& tensor, int64_t width) {
  const bool strays =
      tensor.defined() && width > 1 && !is_aligned(tensor.const_data_ptr(), kVectorBytes);
  return strays ? tensor.clone() : tensor;
}

// Or else a copy, since no address or stride may change the bits.
inline Tensor with_aligned_rows(const Tensor& x) {
  const auto is_whole = [&](int64_t stride) {
    return stride * x.element_size() % kVectorBytes == 0;
  };
  const bool is_usable = x.stride(-1) == 1 && x.stride(-2) >= x.size(-1) &&
                         std::ranges::all_of(x.strides().slice(0, x.dim() - 1), is_whole) &&
                         is_aligned(x.const_data_ptr(), kVectorBytes);
  return is_usable ? x : on_vector_boundary(x.contiguous(), x.size(-1));
}

// An fp64 result is accumulated in fp64.
inline Tensor values_for(const Tensor& x, const Tensor& out) {
  return out.scalar_type() == at::kDouble ? x.to(at::kDouble) : x;
}

// The dimensions of x, the furthest apart in memory first. Repeated values keep their order.
c10::DimVector memory_order(const Tensor& x);

}  // namespace torch_ext::ops
