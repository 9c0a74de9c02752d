#include "kernels/core/linear_epilogue.cuh"
#include "kernels/gemm/hopper/dense.cuh"
#include "kernels/gemm/hopper/fp8_loop.cuh"

namespace torch_ext::gemm::hopper {

template DenseLaunch launch_dense<LinearEpilogue, Math::Fp8>;

}  // namespace torch_ext::gemm::hopper
