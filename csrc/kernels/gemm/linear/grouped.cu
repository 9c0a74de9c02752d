#include "kernels/gemm/hopper/grouped.cuh"

namespace torch_ext::gemm::hopper {

template GroupedLaunch launch_grouped_linear<Math::Fp16>;
template GroupedLaunch launch_grouped_linear<Math::Bf16>;
template GroupedLaunch launch_grouped_linear<Math::Tf32>;
template GroupedLaunch launch_grouped_linear<Math::Fp32>;

}  // namespace torch_ext::gemm::hopper
