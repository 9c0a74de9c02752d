// gemm on the CPU: the product from ATen, in fp32 or fp64.
#include <ATen/OpMathType.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/matmul.h>
#include <ATen/ops/stack.h>

#include "ops/gemm/operator.h"

namespace torch_ext::ops {
namespace {

// BLAS picks its kernel by shape and layout, so it is given blocks of one fixed shape and layout.
Tensor batch_invariant_product(const Tensor& a, const Tensor& b, at::IntArrayRef shape) {
  constexpr int64_t kBlockRows = 64;
  const Tensor rows = b.dim() == 2 ? a.flatten(0, -2) : a;
  c10::DimVector block_shape(rows.sizes());
  block_shape.end()[-2] = kBlockRows;
  const Tensor block = rows.new_zeros(block_shape);
  std::vector<Tensor> products;
  for (const Tensor& part : rows.split(kBlockRows, -2)) {
    block.narrow(-2, 0, part.size(-2)).copy_(part);
    products.push_back(at::matmul(block, b).narrow(-2, 0, part.size(-2)));
  }
  return at::cat(products, -2).reshape(shape);
}

void gemm_cpu(const GemmArgs& args, const Tensor& out) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const auto compute = at::toOpMathType(args.a.scalar_type());
  const Tensor a = args.a.to(compute);
  const Tensor b = args.b.to(compute);
  const Tensor product =
      args.split_k ? batch_invariant_product(a, b, out.sizes()) : at::matmul(a, b);
  Tensor sum = apply_scaling_cpu(product, args.scaling);
  if (given(args.bias)) sum.add_(*args.bias);
  if (args.pre_activation.defined()) args.pre_activation.copy_(sum);
  // ATen's vector code rounds unlike the scalar code for its tail. A stride makes it all scalar.
  if (args.split_k && args.activation != Activation::None)
    sum = at::stack({sum, sum}, -1).select(-1, 0);
  out.copy_(activate(args.activation, sum));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  implement_gemm<gemm_cpu>(library, c10::DispatchKey::CPU);
}

}  // namespace torch_ext::ops
