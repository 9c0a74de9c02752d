// Segments and their rows as the kernels take them.
#pragma once

#include "kernels/reduce/segmented/segments.h"
#include "ops/common/cuda.h"
#include "ops/reduce/layout.h"

namespace torch_ext::ops {

// The kernels balance their work along offsets, so segments with ends are first laid end to end.
class DeviceSegments {
 public:
  explicit DeviceSegments(const SegmentLayout& layout) : layout_(layout), offsets_(layout.offsets) {
    TORCH_CHECK(layout.width <= reduce::kMaxWidth, "segment operators: expected at most ",
                reduce::kMaxWidth, " elements in the dimensions after dim, got ", layout.width);
    if (!layout.ends.defined()) return;
    offsets_ = at::empty({layout.count() + 1}, layout.offsets.options().dtype(at::kLong));
    offsets_from_lengths(layout.ends.to(at::kLong).sub(layout.offsets), offsets_);
  }

  reduce::Segments view() const {
    return {{to_buffer(offsets_)}, {layout_.ends.defined() ? to_buffer(layout_.offsets) : Buffer{}},
            layout_.count(),       layout_.outer,
            layout_.rows,          layout_.width};
  }

 private:
  const SegmentLayout& layout_;
  Tensor offsets_;
};

}  // namespace torch_ext::ops
