// The reductions on CUDA.
#include "ops/reduce/cuda.h"

#include "kernels/reduce/whole.h"
#include "ops/reduce/backend.h"

namespace torch_ext::ops {
namespace {

// Dimensions [begin, end) of x, merged where they allow it.
JointLayout<1> merged(const Tensor& x, int64_t begin, int64_t end) {
  JointLayout<1> layout;
  for (int64_t d = begin; d < end; ++d) layout.push(x.size(d), {x.stride(d)});
  return layout;
}

// Gives `segments` the strides of x, if the kernels can read it there as they would a dense copy.
bool take_strides(reduce::Segments& segments, const Tensor& x, int64_t dim) {
  const auto outer = merged(x, 0, dim).innermost();
  const auto cols = merged(x, dim + 1, x.dim()).innermost();
  const int64_t row_stride = segments.rows > 1 ? x.stride(dim) : segments.width;
  const int64_t outer_stride = outer.size > 1 ? outer.strides[0] : segments.rows * row_stride;
  const int64_t per_vector = kVectorBytes / x.element_size();
  const bool has_vectors = is_aligned(x.const_data_ptr(), kVectorBytes) &&
                           row_stride % per_vector == 0 && outer_stride % per_vector == 0;
  if (outer.size != segments.outer || cols.size != segments.width ||
      cols.strides[0] != (cols.size > 1 ? 1 : 0) || row_stride > reduce::kMaxWidth ||
      (segments.width % per_vector == 0 && !has_vectors)) {
    return false;
  }
  segments.row_stride = row_stride;
  segments.outer_stride = outer_stride;
  return true;
}

void reduce_in_order(const SegmentLayout& layout, const Tensor& x,
                     const reduce::Reduction& reduction, const Tensor& out) {
  CudaContext context(out);
  const DeviceSegments on_device(layout);
  reduce::Segments segments = on_device.view();
  const bool stays = x.numel() == 0 || take_strides(segments, x, layout.dim);
  const Tensor stored = stays ? x : x.clone(at::MemoryFormat::Contiguous);
  reduce::segment_reduce(segments, to_buffer(stored), reduction, to_buffer(out), context);
}

struct CudaBackend {
  static constexpr bool kValidates = false;

  static void reduce_whole(const Tensor& x, const reduce::Reduction& reduction, const Tensor& out) {
    CudaContext context(out);
    JointLayout<1> layout = merged(x, 0, x.dim());
    const auto [col, row, inner, outer] =
        std::array{layout.pop(), layout.pop(), layout.pop(), layout.pop()};
    const bool stays =
        x.numel() > 0 && x.numel() <= reduce::kMaxStridedValues && layout.pop().size == 1;
    const Tensor stored = stays ? x : x.contiguous();
    const auto [data, dtype] = to_buffer(stored);
    const Coord stride{outer.strides[0], inner.strides[0], row.strides[0], col.strides[0]};
    reduce::reduce_whole(
        {data, dtype, stays ? stride : Coord{.col = 1}},
        stays ? Coord{outer.size, inner.size, row.size, col.size} : Coord{1, 1, 1, x.numel()},
        reduction, to_buffer(out), context);
  }

  static void offsets_from_ids(const Tensor& ids, const Tensor& offsets) {
    reduce::offsets_from_ids({to_buffer(ids)}, ids.size(0), offsets.size(0) - 1,
                             offsets.mutable_data_ptr<int64_t>(), CudaContext(offsets));
  }

  static void flatten_batches(const reduce::BatchedIndices& batches, const Tensor& offsets) {
    reduce::flatten_batches(batches, offsets.mutable_data_ptr<int64_t>(), CudaContext(offsets));
  }

  static bool reduce_sparse(const Tensor& ids, const Tensor& x, int64_t dim,
                            const reduce::Reduction& reduction, const Tensor& out) {
    const SegmentLayout layout(x, dim, ids, {});
    if (std::max(layout.rows, layout.width) > reduce::kMaxSparseSide) return false;
    reduce::reduce_sparse(
        {{to_buffer(ids)}, out.size(dim), layout.outer, layout.rows, layout.width}, to_buffer(x),
        reduction, to_buffer(out), CudaContext(out));
    return true;
  }

  static void reduce(const SegmentLayout& layout, const Tensor& x,
                     const reduce::Reduction& reduction, const Tensor& out) {
    const c10::DimVector order = memory_order(x);
    if (std::ranges::is_sorted(order)) return reduce_in_order(layout, x, reduction, out);
    // The result is the smaller of the two to copy.
    const Tensor stored = x.permute(order);
    const int64_t dim = std::ranges::find(order, layout.dim) - order.begin();
    const Tensor result = empty_with_size(stored, dim, layout.count(), out.scalar_type());
    reduce_in_order({stored, dim, layout.offsets, layout.ends}, stored, reduction, result);
    out.permute(order).copy_(result);
  }

  static void transform(const SegmentLayout& layout, const TransformCall& call) {
    CudaContext context(call.out);
    const Tensor x = on_vector_boundary(call.x, layout.width);
    const Tensor w = on_vector_boundary(call.w, layout.width);
    const Tensor y = on_vector_boundary(call.y, layout.width);
    const DeviceSegments segments(layout, call.kind == reduce::TransformKind::Expand);
    const Cover cover = segments.cover();
    const reduce::TransformArgs args{call.kind,         call.reduction, to_buffer(x).data,
                                     to_buffer(w).data, to_buffer(y),   to_buffer(call.out),
                                     cover.view()};
    reduce::segment_transform(segments.view(), args, context);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  ReductionOperators<CudaBackend>::implement(library, c10::DispatchKey::CUDA);
}

}  // namespace torch_ext::ops
