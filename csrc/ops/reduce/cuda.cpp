// The reductions on CUDA.
#include "ops/reduce/cuda.h"

#include "kernels/reduce/whole.h"
#include "ops/reduce/backend.h"

namespace torch_ext::ops {
namespace {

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
    reduce::segment_reduce(DeviceSegments(layout).view(),
                           to_buffer(on_vector_boundary(x, layout.width)), reduction,
                           to_buffer(out), context);
  }

  static void transform(const SegmentLayout& layout, const TransformCall& call) {
    CudaContext context(call.out);
    const Tensor x = on_vector_boundary(call.x, layout.width);
    const Tensor w = on_vector_boundary(call.w, layout.width);
    const Tensor y = on_vector_boundary(call.y, layout.width);
    const Cover cover(layout);
    const reduce::TransformArgs args{call.kind,         call.reduction, to_buffer(x).data,
                                     to_buffer(w).data, to_buffer(y),   to_buffer(call.out),
                                     cover.view()};
    reduce::segment_transform(DeviceSegments(layout).view(), args, context);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  ReductionOperators<CudaBackend>::implement(library, c10::DispatchKey::CUDA);
}

}  // namespace torch_ext::ops
