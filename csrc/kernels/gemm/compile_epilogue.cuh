// Turns an epilogue into the kernels of every path that a dense product can take.
#pragma once

#include "kernels/gemm/compiled_epilogue.h"
#include "kernels/gemm/hopper/dense.cuh"
#include "kernels/gemm/hopper/finish.cuh"
#include "kernels/gemm/hopper/fp8_loop.cuh"
#include "kernels/reduce/splitk.cuh"

namespace torch_ext::gemm {

// To keep the build short, name the tiles that are worth having. For each math that has any, one
// must have 64 rows.
template <template <class> class E, TileFilter kHasTile = every_tile>
requires Epilogue<E<float>>
constexpr CompiledEpilogue compile_epilogue(bool is_linear = false,
                                            hopper::ShiftedLaunch* launch_shifted = nullptr) {
  const auto hopper_launch = [](Math math) -> hopper::DenseLaunch* {
    if (math == Math::Fp16) return hopper::launch_dense<E, Math::Fp16, kHasTile>;
    if (math == Math::Bf16) return hopper::launch_dense<E, Math::Bf16, kHasTile>;
    if (math == Math::Tf32) return hopper::launch_dense<E, Math::Tf32, kHasTile>;
    if (math == Math::Fp8) return hopper::launch_dense<E, Math::Fp8, kHasTile>;
    return hopper::launch_dense<E, Math::Fp32, kHasTile>;
  };
  return {kHasTile,  hopper_launch, hopper::finish_split_tiles<E>, reduce::splitk_reduce_with<E>,
          is_linear, launch_shifted};
}

}  // namespace torch_ext::gemm
