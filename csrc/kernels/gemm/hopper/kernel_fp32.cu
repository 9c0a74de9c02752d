#include "kernels/gemm/hopper/kernel.cuh"

namespace torch_ext::gemm::hopper {

void launch_fp32(ConsumerShape shape, const KernelParams& params, const Context& context) {
  launch_kernel<float, Math::Fp32>(shape, params, context);
}

}  // namespace torch_ext::gemm::hopper
