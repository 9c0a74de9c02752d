// Segments and their rows as the kernels take them.
#pragma once

#include "kernels/reduce/segmented/segments.h"
#include "ops/common/cuda.h"
#include "ops/reduce/layout.h"

namespace torch_ext::ops {

// The kernels balance their work along offsets, so segments with ends are first laid end to end.
class DeviceSegments {
 public:
  // An expansion needs no such offsets: it finds its segments through the cover.
  explicit DeviceSegments(const SegmentLayout& layout, bool only_expands = false)
      : layout_(layout), offsets_(layout.offsets) {
    TORCH_CHECK(layout.width <= reduce::kMaxWidth, "segment operators: expected at most ",
                reduce::kMaxWidth, " elements in the dimensions after dim, got ", layout.width);
    if (!layout.ends.defined() || only_expands) return;
    offsets_ = at::empty({layout.count() + 1}, layout.offsets.options().dtype(at::kLong));
    if (are_few()) {
      reduce::offsets_from_ends({to_buffer(layout.offsets)}, {to_buffer(layout.ends)}, count(),
                                offsets_.mutable_data_ptr<int64_t>(), CudaContext(offsets_));
    } else {
      offsets_from_lengths(layout.ends.to(at::kLong).sub(layout.offsets), offsets_);
    }
  }

  Cover cover() const {
    if (!layout_.ends.defined() || !are_few()) return Cover(layout_);
    const Tensor arrays = at::empty({4, count()}, offsets_.options().dtype(at::kLong));
    reduce::index_cover({to_buffer(layout_.offsets)}, {to_buffer(layout_.ends)}, count(),
                        arrays.mutable_data_ptr<int64_t>(), CudaContext(arrays));
    return Cover(std::array{arrays[0], arrays[1], arrays[2], arrays[3]});
  }

  reduce::Segments view() const {
    return {{to_buffer(offsets_)}, {layout_.ends.defined() ? to_buffer(layout_.offsets) : Buffer{}},
            layout_.count(),       layout_.outer,
            layout_.rows,          layout_.width};
  }

 private:
  bool are_few() const { return layout_.count() > 0 && layout_.count() <= reduce::kFewSegments; }
  int count() const { return static_cast<int>(layout_.count()); }

  const SegmentLayout& layout_;
  Tensor offsets_;
};

}  // namespace torch_ext::ops
