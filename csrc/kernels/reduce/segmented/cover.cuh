// A transform over segments that may overlap. Each thread owns one element and adds up the
// segments that hold its row, which needs no atomics.
#pragma once

#include "kernels/reduce/segmented/partition.cuh"

namespace torch_ext::reduce {

// The transform's y for kSize columns of one segment.
template <class Compute, int kSize>
TX_DEVICE Fragment<Compute, kSize> load_segment_values(const Buffer& y, int64_t index) {
  if (!y) return make_fragment<kSize>([](int) { return Compute{1}; });
  return visit_floating(y.dtype, [&]<class T>(Type<T>) {
    return convert_each<Compute>(load_vector<kSize>(static_cast<const T*>(y.data) + index));
  });
}

template <class Transform>
struct CoverParams {
  Segments segments;
  TransformArgs args;
  // [outer, count, width], unless the transform reduces nothing.
  const typename Transform::Operator::Total* totals;
};

template <class T, class Transform>
__global__ void __launch_bounds__(kReduceThreads)
    cover_kernel(const __grid_constant__ CoverParams<Transform> params) {
  using Compute = ComputeType<T>;
  const auto& [segments, args, totals] = params;
  const int64_t index = int64_t{blockIdx.x} * kReduceThreads + threadIdx.x;
  const int64_t col = index % segments.width;
  const int64_t row = index / segments.width % segments.rows;
  const int64_t outer = index / segments.width / segments.rows;
  wait_for_previous_kernel();
  if (outer >= segments.outer) return;

  const Compute x =
      Transform::kInputs > 0 ? convert<Compute>(static_cast<const T*>(args.x)[index]) : 0;
  Compute sum = 0;
  args.cover.for_each(row, [&](int64_t segment, int64_t rows) {
    const int64_t at = (outer * segments.count + segment) * segments.width + col;
    const auto total =
        Transform::kInputs > 0 ? totals[at] : total_identity<typename Transform::Operator>();
    const Compute y = load_segment_values<Compute, 1>(args.y, at)[0];
    sum += Transform::apply(Transform::prepare(args.reduction, total, y, rows), x, 0);
  });
  static_cast<T*>(args.out.data)[index] = convert<T>(sum);
}

}  // namespace torch_ext::reduce
