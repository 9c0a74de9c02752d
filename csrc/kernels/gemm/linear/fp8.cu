#include "kernels/gemm/hopper/fp8_loop.cuh"
#include "kernels/gemm/linear/launch.cuh"

namespace torch_ext::gemm::hopper {

template DenseLaunch launch_linear<Math::Fp8>;

}  // namespace torch_ext::gemm::hopper
