// The gradient of a gated MLP's input: one product whose K runs over both weights.
#include "kernels/blocks/mlp.h"
#include "kernels/blocks/whole_tiles.cuh"
#include "kernels/core/linear_epilogue.cuh"
#include "kernels/gemm/compiled_epilogue.h"
#include "kernels/gemm/hopper/chained_producer.cuh"

namespace torch_ext::blocks {
namespace {

namespace hopper = gemm::hopper;

template <Math kMath>
void launch_chained(const gemm::Plan& plan, const hopper::DenseParams& dense,
                    const hopper::TmaParams& second, int seam, const Context& context) {
  const hopper::KernelParams<gemm::Schedule, hopper::ChainedParams> params{
      {dense.producer, {second.maps[0], second.maps[1]}, seam},
      dense.block,
      dense.scheduler,
      dense.result};
  hopper::launch_tile<hopper::ChainedProducer<kMath>, LinearEpilogue<float>, kMath,
                      gemm::block_tile>(plan.consumer, params, context);
}

}  // namespace

bool run_chained(gemm::Problem first, gemm::Problem second, const gemm::Forced& forced,
                 Context& context) {
  const DType dtype = first.a.view.dtype;
  if (size_of(dtype) != 2 || gemm::path_for(dtype, false, forced, context) != gemm::Path::Hopper ||
      first.a.k_major() != second.a.k_major() || first.b.k_major() != second.b.k_major()) {
    return false;
  }
  const Math math = hopper::math_of(first);
  const int seam = static_cast<int>(ceil_div(first.k(), gemm::block_k(math)));
  gemm::Shape shape = hopper::shape_of(first, 0, context);
  shape.k = int64_t{2} * seam * gemm::block_k(math);
  shape.has_tile = gemm::block_tile;
  shape.keeps_operands = true;
  const gemm::Plan plan = gemm::choose_plan(shape, forced);

  for (gemm::Problem* problem : {&first, &second}) {
    gemm::pack_operands(*problem, !problem->a.is_aligned(), !problem->b.is_aligned(), context);
  }
  hopper::DenseParams params = hopper::make_params(first, plan, context);
  const hopper::TmaParams others = hopper::make_params(second, plan, context).producer;
  hopper::for_each_launch(params, first.size, 2 * seam, plan, context, [&] {
    const auto launch =
        math == Math::Fp16 ? launch_chained<Math::Fp16> : launch_chained<Math::Bf16>;
    launch(plan, params, others, seam, context);
    if (params.scheduler.has_partials()) gemm::kLinearEpilogue.finish(params, context);
  });
  return true;
}

}  // namespace torch_ext::blocks
