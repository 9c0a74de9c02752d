// FP8 products on CUDA. Without their kernels, it emulates as the CPU does.
#include "ops/common/device.h"
#include "ops/products/grouped_cuda.h"
#include "ops/products/scaled.h"

namespace torch_ext::ops {

namespace {

// The kernel reads the scales of neighbouring rows side by side. Those of a batch may count as
// rows.
Tensor with_adjacent_rows(const Tensor& scale) {
  int64_t dim = scale.dim() - 2;
  while (dim > 0 && scale.size(dim) == 1) --dim;
  if (scale.size(dim) == 1 || scale.stride(dim) <= 1) return scale;
  return scale.movedim(-1, 0).contiguous().movedim(0, -1);
}

}  // namespace

void scaled_gemm_cuda(const ScaledArgs& args, const Tensor& out) {
  GemmArgs product = args.product;
  if (!can(out.device(), Ability::Fp8) || product.a.numel() == 0 || product.b.numel() == 0) {
    return emulate_scaled_gemm(args, out);
  }
  const KernelGuard guard;
  const auto [a_scale, b_scale] = full_rank_scales(args);
  product.a_scale = with_adjacent_rows(spread_over_blocks(a_scale, -2, product.a.size(-2)));
  const bool has_gaps = b_scale.size(-1) == product.b.size(-1) && b_scale.stride(-1) > 1;
  product.b_scale = has_gaps ? b_scale.contiguous() : b_scale;
  if (!given(args.offsets)) return gemm_cuda(product, out);
  const Tensor offsets = args.offsets->contiguous();
  auto [problem, groups] =
      describe_grouped(product, offsets, product.a.size(args.grouped().cuts_rows() ? 0 : 1), out);
  groups.on_blocks = args.on_blocks;
  CudaContext context = context_for_products(out);
  gemm::run_grouped(problem, groups, forced_route(), context);
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  implement_product<ScaledArgs, scaled_gemm_cuda>(library, c10::DispatchKey::CUDA);
}

}  // namespace torch_ext::ops
