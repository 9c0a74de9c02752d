#include "kernels/gemm/linear/launch.cuh"

namespace torch_ext::gemm::hopper {

template DenseLaunch launch_linear<Math::Fp16>;

}  // namespace torch_ext::gemm::hopper
