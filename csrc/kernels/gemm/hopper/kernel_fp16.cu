#include "kernels/gemm/hopper/kernel.cuh"

namespace torch_ext::gemm::hopper {

void launch_fp16(ConsumerShape shape, const KernelParams& params, const Context& context) {
  launch_kernel<__half, Math::Half>(shape, params, context);
}

}  // namespace torch_ext::gemm::hopper
