// What a launch needs from its caller: a device, a stream and scratch memory.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <functional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "kernels/core/matrix.h"

struct cublasLtContext;

namespace torch_ext {

// What the running code was compiled for. That is not the GPU's own version: PTX of an older target
// also runs on a new GPU, without that GPU's features.
enum class Target : uint8_t {
  Portable = 1,
  Clusters,  // sm_90 and later, which also overlap their launches
  Wgmma,     // sm_90a alone
};

// The major version of the first GPUs that the kernels run on.
inline constexpr int kOldestCapability = 8;

// Whether a device's name has this model, and not a longer number that begins with it.
constexpr bool is_model(std::string_view name, std::string_view model) {
  const size_t at = name.find(model);
  return at != std::string_view::npos && name.substr(at + model.size(), 1) != "0";
}
static_assert(is_model("NVIDIA H20", "H20") && is_model("NVIDIA H20-3e", "H20") &&
              !is_model("NVIDIA H200", "H20") && !is_model("NVIDIA GH200 480GB", "H20") &&
              !is_model("NVIDIA H100 PCIe", "H20"));

// Its device is the current one.
class Context {
 public:
  // Kernels that size their grid by the SMs leave `spare_sms` of them to other streams.
  Context(const cudaDeviceProp& properties, int device, cudaStream_t stream, int spare_sms)
      : properties_(&properties), device_(device), stream_(stream), spare_sms_(spare_sms) {}
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  virtual ~Context() = default;

  int device() const { return device_; }
  std::string_view device_name() const { return properties_->name; }
  cudaStream_t stream() const { return stream_; }
  int sm_count() const { return properties_->multiProcessorCount - spare_sms_; }
  bool leaves_sms() const { return spare_sms_ > 0; }
  Target target() const;
  // Of its memory, as the model is specified.
  int gigabytes_per_second() const;

  // Uninitialised, aligned to 256 bytes, and valid for launches made while the context lives.
  virtual void* allocate(size_t bytes) = 0;

  // The same for a product's result, which PyTorch's deterministic mode fills like any tensor.
  virtual void* allocate_result(size_t bytes) { return allocate(bytes); }

  // What `launches` allocates is valid for those launches alone.
  virtual void with_own_scratch(const std::function<void()>& launches) { launches(); }

  virtual cublasLtContext* cublas_handle() = 0;

  template <class T>
  T* allocate_array(int64_t count) {
    return static_cast<T*>(allocate(count * sizeof(T)));
  }

 private:
  const cudaDeviceProp* properties_;
  int device_;
  cudaStream_t stream_;
  int spare_sms_;
};

// Row-major scratch memory, with each row padded to a multiple of `row_alignment` bytes.
inline MatrixView allocate_matrix(const Coord& size, DType dtype, int64_t row_alignment,
                                  Context& context, bool is_result = false) {
  const int64_t pitch = round_up(size.col, row_alignment / size_of(dtype));
  const auto unless_single = [](int64_t count, int64_t stride) { return count == 1 ? 0 : stride; };
  const int64_t bytes = size.outer * size.inner * size.row * pitch * size_of(dtype);
  return {is_result ? context.allocate_result(bytes) : context.allocate(bytes),
          dtype,
          {unless_single(size.outer, size.inner * size.row * pitch),
           unless_single(size.inner, size.row * pitch), unless_single(size.row, pitch),
           unless_single(size.col, 1)}};
}

inline void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears the error, so that it is not blamed on the next caller.
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorUnsupportedPtxVersion) {
    int device = 0;
    int major = kOldestCapability;
    cudaGetDevice(&device);
    cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
    if (major < kOldestCapability) {
      throw std::runtime_error("torch_ext: expected a GPU of compute capability " +
                               std::to_string(kOldestCapability) + " or later, got " +
                               std::to_string(major) + ". Use PyTorch's operators on this one.");
    }
    throw std::runtime_error(
        "torch_ext was not built for this GPU. Rebuild it from its source folder, for the compute "
        "capability that `python -m torch_ext` shows:\n"
        "  TORCH_CUDA_ARCH_LIST=<capability> pip install --no-deps --force-reinstall .");
  }
  throw std::runtime_error(std::string("torch_ext: CUDA error: ") + cudaGetErrorString(status));
}

}  // namespace torch_ext
