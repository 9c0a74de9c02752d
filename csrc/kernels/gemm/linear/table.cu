// The linear epilogue has every tile, so its kernels are compiled in several files, side by side.
#include "kernels/core/linear_epilogue.cuh"
#include "kernels/gemm/compile_epilogue.cuh"
#include "kernels/gemm/hopper/shifted.h"

namespace torch_ext::reduce {
extern template SplitKReduce splitk_reduce_with<LinearEpilogue>;
}  // namespace torch_ext::reduce

namespace torch_ext::gemm {

namespace hopper {
extern template DenseLaunch launch_dense<LinearEpilogue, Math::Fp16>;
extern template DenseLaunch launch_dense<LinearEpilogue, Math::Bf16>;
extern template DenseLaunch launch_dense<LinearEpilogue, Math::Tf32>;
extern template DenseLaunch launch_dense<LinearEpilogue, Math::Fp32>;
extern template DenseLaunch launch_dense<LinearEpilogue, Math::Fp8>;
}  // namespace hopper

const CompiledEpilogue kLinearEpilogue =
    compile_epilogue<LinearEpilogue>(/*is_linear=*/true, hopper::launch_shifted);

}  // namespace torch_ext::gemm
