#include "kernels/core/linear_epilogue.cuh"
#include "kernels/gemm/hopper/fp8_loop.cuh"
#include "kernels/gemm/hopper/grouped.cuh"

namespace torch_ext::gemm::hopper {

template GroupedLaunch launch_grouped<LinearEpilogue<float>, Math::Fp8, group_tile>;

}  // namespace torch_ext::gemm::hopper
