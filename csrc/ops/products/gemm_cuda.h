// What every product on CUDA takes from PyTorch's settings and tensors.
#pragma once

#include <ATen/Context.h>

#include "kernels/gemm/adapted.h"
#include "ops/common/forced.h"
#include "ops/common/matrix_cuda.h"
#include "ops/products/gemm_operator.h"
#include "ops/products/segments.h"

namespace torch_ext::ops {

// The SMs that PyTorch's carve-out keeps free of products.
inline int spare_sms(c10::Device device) {
  const int spare = at::globalContext()._SMCarveout_EXPERIMENTAL().value_or(0);
  if (spare == 0) return 0;
  const int sms = at::cuda::getDeviceProperties(device.index())->multiProcessorCount;
  TORCH_CHECK(0 <= spare && spare < sms, "gemm: expected an SM carve-out from 0 to ", sms - 1,
              ", got ", spare);
  return spare;
}

inline CudaContext context_for_products(const Tensor& tensor) {
  return {tensor.device(), spare_sms(tensor.device())};
}

// Gives FP8 operands their scales. The views have the strides of the batch and of a's rows.
inline void add_scales(gemm::Problem& problem, const GemmArgs& args, MatrixView of_a,
                       MatrixView of_b) {
  if (!args.a_scale.defined()) return;
  of_a.stride.col = broadcast_stride(args.a_scale, -1);
  of_b.stride.row = broadcast_stride(args.b_scale, -1);
  of_b.stride.col = broadcast_stride(args.b_scale, -2);
  problem.a.scales = {of_a};
  problem.b.scales = {of_b, args.b_scale.size(-1) != args.b.size(-1) && args.b_scale.size(-1) > 1,
                      args.b_shares};
}

// The backend, which takes checked arguments.
void gemm_cuda(const GemmArgs& args, const Tensor& out);

// The same for matrices of 16 bits on Hopper, with a limit of a's rows or of the sum.
void limited_gemm_cuda(const GemmArgs& args, const Tensor& out, const gemm::Limit& limit);

// `out` may be undefined.
gemm::Problem describe_segments(const Segments& segments, const Tensor& out);
std::vector<gemm::Term> describe_terms(const Terms& terms);

}  // namespace torch_ext::ops
