// Describes a grouped product to the kernels.
#pragma once

#include "kernels/gemm/groups.h"
#include "ops/products/gemm_cuda.h"
#include "ops/products/gemm_operator.h"

namespace torch_ext::ops {

struct GroupedProblem {
  gemm::Problem problem;
  gemm::Groups groups;
};

// The offsets are contiguous, and cut a dimension of `length`, which a gathered operand does not
// have. That dimension of the operands is at least 1.
inline GroupedProblem describe_grouped(const GemmArgs& args, const Tensor& offsets, int64_t length,
                                       const Tensor& out) {
  const bool cut_sum = args.b.dim() == 2;
  const int64_t count = offsets.size(0) - 1;
  const Coord size{1, cut_sum ? count : 1, cut_sum ? args.a.size(0) : length, args.b.size(-1)};
  const int64_t k = cut_sum ? std::max<int64_t>(length, 1) : args.a.size(1);
  check_dimensions(size.row, size.col, k);
  MatrixView bias = matrix_view(args.bias.value_or(Tensor()));
  bias.stride = {.outer = bias.stride.row, .col = bias.stride.col};
  const Coord groups{1, count};
  GroupedProblem described{{size,
                            {matrix_view(args.a), groups, size.row, k},
                            {batch_view(args.b).transposed(), groups, size.col, k},
                            {batch_view(out), batch_view(source_to_read(args.scaling)), bias,
                             to_scale(args.scaling.alpha), to_scale(args.scaling.beta),
                             args.activation, batch_view(args.pre_activation)},
                            allows_tf32(args.a.scalar_type())},
                           {{to_buffer(offsets)}, count, length, cut_sum}};
  MatrixView b_scale = matrix_view(args.b_scale);
  b_scale.stride.outer = broadcast_stride(args.b_scale, -3);
  add_scales(described.problem, args, matrix_view(args.a_scale), b_scale);
  return described;
}

}  // namespace torch_ext::ops
