// grouped_gemm on CUDA.
#include "ops/products/grouped_cuda.h"

#include "ops/common/path.h"
#include "ops/products/grouped_operator.h"

namespace torch_ext::ops {
namespace {

void grouped_gemm_cuda(const GroupedGemmArgs& args, const Tensor& out) {
  GemmArgs product = args.product;
  if (cuda_path(out.device(), product.a.scalar_type()) != Path::Hopper) {
    return grouped_gemm_by_loop(args, out);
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
  implement_grouped_gemm<grouped_gemm_cuda>(library, c10::DispatchKey::CUDA);
}

}  // namespace torch_ext::ops
