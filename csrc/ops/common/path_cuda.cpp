#include "kernels/gemm/route.h"
#include "ops/common/forced.h"
#include "ops/common/matrix_cuda.h"
#include "ops/common/path.h"

namespace torch_ext::ops {

Path cuda_path(c10::Device device, c10::ScalarType operands) {
  // Not even the kernel that tells the target runs there.
  if (at::cuda::getDeviceProperties(device.index())->major < kOldestCapability) return Path::Cublas;
  return gemm::path_for(to_dtype(operands), allows_tf32(operands), forced_route(),
                        CudaContext(device, 0));
}

}  // namespace torch_ext::ops
