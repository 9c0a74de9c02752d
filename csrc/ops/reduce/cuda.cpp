// The reductions on CUDA.
#include "ops/common/cuda.h"

#include <ATen/ops/arange.h>

#include "kernels/reduce/segmented/segments.h"
#include "kernels/reduce/whole.h"
#include "ops/reduce/backend.h"

namespace torch_ext::ops {
namespace {

Buffer to_buffer(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {const_cast<void*>(tensor.const_data_ptr()), to_dtype(tensor.scalar_type())};
}

// The kernels add in another order where they cannot load whole vectors. An address must not
// decide that, so such a tensor is copied.
Tensor on_vector_boundary(const Tensor& tensor, const SegmentLayout& layout) {
  const bool strays =
      tensor.defined() && layout.width > 1 && !is_aligned(tensor.const_data_ptr(), kVectorBytes);
  return strays ? tensor.clone() : tensor;
}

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

// The arrays of reduce::CoverIndex.
std::array<Tensor, 4> build_cover_index(const SegmentLayout& layout) {
  const auto [starts, order] = layout.offsets.to(at::kLong).sort(/*stable=*/true, 0, false);
  const Tensor ends = layout.ends.to(at::kLong).index_select(0, order);
  const Tensor past = at::arange(1, layout.count() + 1, order.options());
  const Tensor greatest =
      kSegmentReduce(ends, "max", past.bitwise_and(past.sub(1)), past, 0, {}, {}, {}, false);
  return {order, starts, ends, greatest};
}

struct CudaBackend {
  static constexpr bool kValidates = false;

  static void reduce_whole(const Tensor& x, const reduce::Reduction& reduction, const Tensor& out) {
    CudaContext context(out);
    reduce::reduce_whole(to_buffer(x), x.numel(), reduction, to_buffer(out), context);
  }

  static void offsets_from_ids(const Tensor& ids, const Tensor& offsets) {
    reduce::offsets_from_ids({to_buffer(ids)}, ids.size(0), offsets.size(0) - 1,
                             offsets.mutable_data_ptr<int64_t>(), CudaContext(offsets));
  }

  static void reduce(const SegmentLayout& layout, const Tensor& x,
                     const reduce::Reduction& reduction, const Tensor& out) {
    CudaContext context(out);
    reduce::segment_reduce(DeviceSegments(layout).view(), to_buffer(on_vector_boundary(x, layout)),
                           reduction, to_buffer(out), context);
  }

  static void transform(const SegmentLayout& layout, const TransformCall& call) {
    CudaContext context(call.out);
    const Tensor x = on_vector_boundary(call.x, layout);
    const Tensor w = on_vector_boundary(call.w, layout);
    const Tensor y = on_vector_boundary(call.y, layout);
    reduce::TransformArgs args{call.kind,
                               call.reduction,
                               to_buffer(x).data,
                               to_buffer(w).data,
                               to_buffer(y),
                               to_buffer(call.out),
                               {}};
    std::array<Tensor, 4> index;
    if (layout.ends.defined()) {
      index = build_cover_index(layout);
      const auto array = [&](size_t i) { return index[i].const_data_ptr<int64_t>(); };
      args.cover = {array(0), array(1), array(2), array(3)};
    }
    reduce::segment_transform(DeviceSegments(layout).view(), args, context);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  ReductionOperators<CudaBackend>::implement(library, c10::DispatchKey::CUDA);
}

}  // namespace torch_ext::ops
