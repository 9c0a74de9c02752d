#include "kernels/gemm/route.h"

#include "kernels/gemm/compiled_epilogue.h"
#include "kernels/gemm/cublas.h"
#include "kernels/gemm/hopper/run.h"

namespace torch_ext::gemm {
namespace {

// The H20's tensor cores are so slow that six bf16 products lose to plain fp32.
constexpr bool is_h20(std::string_view name) {
  const size_t at = name.find("H20");
  return at != std::string_view::npos && name.substr(at + 3, 1) != "0";
}
static_assert(is_h20("NVIDIA H20") && is_h20("NVIDIA H20-3e") && !is_h20("NVIDIA H200") &&
              !is_h20("NVIDIA GH200 480GB") && !is_h20("NVIDIA H100 PCIe"));

bool has_hopper_kernel(const Problem& problem, const Forced& forced, const Context& context) {
  const auto is_compiled = [&](const ConsumerShape& shape) {
    return problem.epilogue->has_tile(hopper::math_of(problem), shape);
  };
  return path_for(problem.a.view.dtype, problem.allow_tf32, forced, context) == Path::Hopper &&
         std::ranges::any_of(kConsumerShapes, is_compiled);
}

}  // namespace

Path path_for(DType operands, bool allow_tf32, const Forced& forced, const Context& context) {
  const bool is_slow = operands == DType::Float && !allow_tf32 && is_h20(context.device_name());
  const bool is_ours =
      context.target() == Target::Wgmma && operands != DType::Double && !is_slow && !forced.cublas;
  return is_ours ? Path::Hopper : Path::Cublas;
}

Route choose_route(Problem& problem, const Options& options, const Context& context) {
  const auto& [split_k, forced] = options;
  const bool leaves_product_out = problem.epilogue->is_linear && problem.output.alpha.is_number(0);
  if (problem.k() == 0 || leaves_product_out) return {Path::EpilogueOnly};
  const bool is_ours = has_hopper_kernel(problem, forced, context);
  const Math math = hopper::math_of(problem);
  // Both paths store rows fastest, but cuBLAS is batch invariant only along the rows it is given.
  const bool swaps = is_ours ? may_swap(math, split_k.has_value()) : !split_k;
  if (problem.output.out.stride.row == 1 && problem.size.col > 1 && swaps &&
      !problem.b.scales.by_blocks) {
    problem = problem.swapped();
  }
  if (!is_ours && !split_k) {
    return {Path::Cublas, cublas_packs(problem, problem.a) || cublas_packs(problem, problem.b)};
  }
  const bool packs = !problem.a.is_aligned() || !problem.b.is_aligned();
  if (!is_ours) return {Path::Cublas, packs};
  if (!forced.plan) {
    return {Path::Hopper, packs,
            choose_plan(hopper::shape_of(problem, split_k.value_or(0), context))};
  }
  if (!forced.plan->suits(math) || (forced.plan->swapped && problem.b.scales.by_blocks)) {
    throw std::runtime_error("gemm: the forced plan has no kernel for these operands");
  }
  return {Path::Hopper, packs, *forced.plan};
}

void run(Problem problem, const Options& options, Context& context) {
  const Route route = choose_route(problem, options, context);
  if (route.path == Path::EpilogueOnly) {
    const DType dtype = problem.a.view.dtype;
    const MatrixView nothing{.dtype = is_fp8(dtype) ? DType::Float : dtype};
    problem.epilogue->apply(problem.size, {nothing, 0, 0}, problem.output, context);
  } else if (route.path == Path::Hopper) {
    hopper::run(problem, route.plan, context);
  } else {
    (options.split_k ? run_cublas_batch_invariant : run_cublas)(problem, context);
  }
}

}  // namespace torch_ext::gemm
