// gemm on CUDA: describes the tensors to the kernels and picks the path.
#include "ops/common/cuda.h"

#include "kernels/gemm/cublas.h"
#include "kernels/gemm/hopper/run.h"
#include "kernels/gemm/pack.h"
#include "kernels/reduce/splitk.h"
#include "ops/gemm/operator.h"
#include "ops/gemm/planning.h"

namespace torch_ext::ops {
namespace {

bool has_own_kernel(DType dtype, const Context& context) {
  return kBuiltForHopper && context.compute_capability() == 90 && size_of(dtype) == 2;
}

void run(gemm::Problem problem, std::optional<int64_t> split_k, Context& context) {
  if (problem.k() == 0 || problem.output.alpha.is_number(0)) {
    const MatrixView nothing{.dtype = problem.a.view.dtype};
    reduce::splitk_reduce(problem.size, {nothing, 0, 0}, problem.output, context);
    return;
  }
  // Both paths store rows fastest.
  if (problem.output.out.stride.row == 1 && problem.size.col > 1) problem = problem.swapped();
  problem.a = gemm::pack_unless_aligned(problem.a, context);
  problem.b = gemm::pack_unless_aligned(problem.b, context);

  const GemmOverride forced = gemm_override();
  if (forced.cublas || !has_own_kernel(problem.a.view.dtype, context)) {
    gemm::run_cublas(problem, at::cuda::getCurrentCUDABlasHandle(), context);
    return;
  }
  const Coord& size = problem.size;
  const gemm::Shape shape{
      size.outer * size.inner, size.row,          size.col, problem.k(), problem.a.k_major(),
      problem.b.k_major(),     context.sm_count()};
  gemm::Plan plan = forced.plan ? *forced.plan : gemm::choose_plan(shape);
  if (split_k) plan.split_k = static_cast<int>(*split_k);
  gemm::hopper::run(problem, plan, context);
}

void gemm_cuda(const GemmArgs& args, const Tensor& out) {
  enum : uint8_t { kA, kB, kC, kBias, kOut, kTensors };
  const Tensor& a = args.a;
  const Tensor& b = args.b;
  const Tensor c = source_to_read(args.scaling);
  const Tensor bias = args.bias.value_or(Tensor());
  const auto stride = broadcast_stride;

  // b does not vary along M, so M merges with any batch dimensions that b is broadcast over.
  JointLayout<kTensors> layout;
  for (int64_t d = -out.dim(); d < -1; ++d) {
    layout.push(out.size(d),
                {stride(a, d), d < -2 ? stride(b, d) : 0, stride(c, d), 0, stride(out, d)});
  }
  using Dim = JointLayout<kTensors>::Dim;
  const Dim row = layout.innermost().strides[kB] == 0 ? layout.pop() : Dim{};
  const Dim col{out.size(-1), {0, stride(b, -1), stride(c, -1), stride(bias, -1), stride(out, -1)}};
  const int64_t k = a.size(-1);
  TORCH_CHECK(std::max({row.size, col.size, k}) <= gemm::kMaxDimension,
              "gemm: expected M, N and K of at most ", gemm::kMaxDimension, ", got ", row.size,
              ", ", col.size, " and ", k);

  const Scale alpha = to_scale(args.scaling.alpha);
  const Scale beta = to_scale(args.scaling.beta);
  layout.for_each_batch({&a, &b, &c, &bias, &out}, row, col, [&](const Coord& size, auto views) {
    CudaContext context(out);
    views[kB] = views[kB].transposed();
    views[kA].stride.col = stride(a, -1);
    views[kB].stride.col = stride(b, -2);
    run({size,
         {views[kA], size, size.row, k},
         {views[kB], size, size.col, k},
         {views[kOut], views[kC], views[kBias], alpha, beta}},
        args.split_k, context);
  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  GemmOperator::implement<gemm_cuda>(library, c10::DispatchKey::CUDA);
}

}  // namespace torch_ext::ops
