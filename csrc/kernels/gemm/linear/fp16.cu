#include "kernels/core/linear_epilogue.cuh"
#include "kernels/gemm/hopper/dense.cuh"

namespace torch_ext::gemm::hopper {

template DenseLaunch launch_dense<LinearEpilogue, Math::Fp16>;

}  // namespace torch_ext::gemm::hopper
