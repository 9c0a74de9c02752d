// grouped_gemm on CUDA.
#include "ops/products/grouped_cuda.h"

#include "ops/common/arguments.h"
#include "ops/products/grouped_operator.h"

namespace torch_ext::ops {
namespace {

// Undefined unless PyTorch has one kernel for all of it. An epilogue would round twice, and so may
// PyTorch's own loop.
Tensor by_grouped_mm(const GroupedGemmArgs& args) {
  const GemmArgs& product = args.product;
  const Tensor& a = product.a;
  const at::ScalarType dtype = a.scalar_type();
  const bool is_plain =
      !given(product.scaling.c) && !given(product.bias) && product.scaling.alpha.is_number(1) &&
      product.activation == Activation::None && product.out_dtype.value_or(dtype) == dtype;
  if (!is_plain || !is_floating(dtype) || can(a.device(), Ability::Multiply, dtype) ||
      !can(a.device(), Ability::GroupedMm, dtype)) {
    return {};
  }
  const KernelGuard guard;
  args.check();
  return grouped_mm_cuda(a, product.b, args.offsets, /*starts_at_0=*/false);
}

void grouped_gemm_cuda(const GroupedGemmArgs& args, const Tensor& out) {
  GemmArgs product = args.product;
  if (!can(out.device(), Ability::Multiply, product.a.scalar_type())) {
    const Tensor made =
        out.scalar_type() == product.a.scalar_type() ? by_grouped_mm(args) : Tensor();
    if (made.defined()) {
      const KernelGuard guard;
      out.copy_(made);
    } else {
      grouped_gemm_by_loop(args, out);
    }
    return;
  }
  const int64_t length = product.a.size(args.cuts_rows() ? 0 : 1);
  // TMA describes no empty matrix, and zeros give the same product.
  if (product.a.numel() == 0 || product.b.numel() == 0) {
    product.a = product.a.new_zeros({out.size(-2), 1});
    product.b = product.b.new_zeros({1, out.size(-1)});
    if (args.cuts_rows()) product.b = product.b.unsqueeze(0);
  }
  const Tensor offsets = args.offsets.contiguous();
  const auto [problem, groups] = describe_grouped(product, offsets, length, out);
  CudaContext context = context_for_products(out);
  gemm::run_grouped(problem, groups, forced_route(), context);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  implement_product<GroupedGemmArgs, grouped_gemm_cuda, by_grouped_mm>(library,
                                                                       c10::DispatchKey::CUDA);
}

}  // namespace torch_ext::ops
