// gemm on the CPU: the product from ATen, in fp32 or fp64.
#include <ATen/OpMathType.h>
#include <ATen/ops/matmul.h>

#include "ops/gemm/operator.h"

namespace torch_ext::ops {
namespace {

void gemm_cpu(const GemmArgs& args, const Tensor& out) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const auto compute = at::toOpMathType(args.a.scalar_type());
  store_scaled_cpu(at::matmul(args.a.to(compute), args.b.to(compute)), args.scaling, args.bias,
                   out);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  GemmOperator::implement<gemm_cpu>(library, c10::DispatchKey::CPU);
}

}  // namespace torch_ext::ops
