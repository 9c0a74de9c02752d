#include "kernels/gemm/hopper/tensor_map.h"

#include <cudaTypedefs.h>

#include <algorithm>
#include <array>

namespace torch_ext::gemm::hopper {
namespace {

// Fetched through the runtime, so that the library loads where there is no driver.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                              cudaEnableDefault));
  if (function == nullptr)
    throw std::runtime_error("torch_ext: the CUDA driver has no TMA support");
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

}  // namespace

CUtensorMap make_tensor_map(const MatrixView& matrix, const Coord& size, Box box,
                            const Context& context, bool to_tf32) {
  static const auto encoder = find_encoder();
  const int bytes = size_of(matrix.dtype);
  const auto count = [](int64_t value) { return static_cast<cuuint64_t>(value); };
  // A dimension of size 1 still needs a valid stride.
  const auto pitch = [&](int64_t stride) {
    return count(std::max<int64_t>(stride * bytes, kVectorBytes));
  };
  const std::array sizes{count(size.col), count(size.row), count(size.inner), count(size.outer)};
  const std::array strides{pitch(matrix.stride.row), pitch(matrix.stride.inner),
                           pitch(matrix.stride.outer)};
  const std::array<cuuint32_t, 4> sides{static_cast<cuuint32_t>(box.row_bytes / bytes),
                                        static_cast<cuuint32_t>(box.rows), 1, 1};
  const std::array<cuuint32_t, 4> steps{1, 1, 1, 1};

  const auto bits = bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                    : bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                 : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  const auto type = to_tf32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : bits;

  const auto swizzle =
      box.row_bytes == kLineBytes ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE;

  CUtensorMap map;
  const auto encode = [&] {
    return encoder(&map, type, sizes.size(), matrix.data, sizes.data(), strides.data(),
                   sides.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                   CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult status = encode();
  if (status == CUDA_ERROR_INVALID_CONTEXT) {
    // A thread that has made no CUDA call yet, such as autograd's, has no current context.
    check_cuda(cudaSetDevice(context.device()));
    status = encode();
  }
  // An earlier kernel's assertion may show here first.
  if (status == CUDA_ERROR_ASSERT) check_cuda(cudaErrorAssert);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("torch_ext: cuTensorMapEncodeTiled failed with error " +
                             std::to_string(status));
  }
  return map;
}

}  // namespace torch_ext::gemm::hopper
