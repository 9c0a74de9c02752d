// Plans and launches a product whose epilogue has its own Params, and so needs whole tiles.
#pragma once

#include "kernels/gemm/hopper/dense.cuh"
#include "kernels/gemm/hopper/run.h"
#include "kernels/gemm/pack.h"

namespace torch_ext::blocks {

using gemm::Math;

template <Float16 T>
inline constexpr Math kMathOf = std::is_same_v<T, __half> ? Math::Fp16 : Math::Bf16;

inline gemm::Shape in_whole_tiles(gemm::Shape shape) {
  shape.has_tile = gemm::block_tile;
  shape.keeps_operands = shape.long_epilogue = true;
  shape.out_by_vector = true;
  return shape;
}

inline gemm::Shape whole_tile_shape(const gemm::Problem& problem, const Context& context) {
  return in_whole_tiles(gemm::hopper::shape_of(problem, /*split_k=*/1, context));
}

template <class T, HasOwnParams E>
void run_whole_tiles(gemm::Problem problem, const gemm::Plan& plan,
                     const typename E::Params& epilogue, Context& context) {
  namespace hopper = gemm::hopper;
  constexpr Math kMath = kMathOf<T>;
  problem.output.pads_rows = true;
  gemm::pack_operands(problem, !problem.a.is_aligned(), !problem.b.is_aligned(), context);
  hopper::WithEpilogue<hopper::DenseParams, typename E::Params> params{
      hopper::make_params(problem, plan, context), epilogue};
  const int k_blocks = static_cast<int>(ceil_div(problem.k(), gemm::block_k(kMath)));
  hopper::for_each_launch(params, problem.size, k_blocks, plan, context, [&] {
    hopper::launch_tile<hopper::TmaProducer<kMath>, E, kMath, gemm::block_tile>(plan.consumer,
                                                                                params, context);
  });
}

}  // namespace torch_ext::blocks
