// Runs softcap.cu on every path of the GEMM, without PyTorch, and checks it.
#include <cublasLt.h>
#include <cuda_bf16.h>

#include <cmath>
#include <cstdio>

#include "kernels/gemm/compiled_epilogue.h"
#include "kernels/gemm/route.h"

namespace torch_ext::gemm {
extern const CompiledEpilogue kSoftcap;  // The one line that names it.
}

using namespace torch_ext;

// Its memory is never freed.
struct PlainContext : Context {
  explicit PlainContext(const cudaDeviceProp& properties) : Context(properties, 0, nullptr, 0) {
    cublasLtCreate(&handle);
  }

  void* allocate(size_t bytes) override {
    void* memory = nullptr;
    check_cuda(cudaMallocManaged(&memory, bytes));
    return memory;
  }

  cublasLtHandle_t cublas_handle() override { return handle; }

  cublasLtHandle_t handle = nullptr;
};

int main() {
  constexpr int kM = 200, kN = 264, kK = 320;
  constexpr float kCap = 30;
  cudaDeviceProp properties;
  check_cuda(cudaGetDeviceProperties(&properties, 0));
  PlainContext context(properties);
  auto* a = context.allocate_array<__nv_bfloat16>(kM * kK);
  auto* b = context.allocate_array<__nv_bfloat16>(kN * kK);
  for (int i = 0; i < kM * kK; ++i) a[i] = i * 7 % 11 - 5;
  for (int i = 0; i < kN * kK; ++i) b[i] = i * 3 % 13 - 6;

  const Coord size{1, 1, kM, kN};
  const auto operand = [&](void* data, int rows) {
    return gemm::Operand({data, DType::BFloat16, {.row = kK, .col = 1}}, size, rows, kK);
  };
  const std::pair<const char*, gemm::Options> paths[] = {
      {"whole tiles", {.split_k = 1}}, {"split K", {.split_k = 3}}, {"cuBLAS", {{}, {true}}}};
  bool is_right = true;
  for (const auto& [name, options] : paths) {
    const MatrixView out = allocate_matrix(size, DType::Float, kVectorBytes, context);
    gemm::run(
        {size, operand(a, kM), operand(b, kN), {.out = out, .alpha = {kCap}}, &gemm::kSoftcap},
        options, context);
    check_cuda(cudaDeviceSynchronize());
    int wrong = 0;
    for (int i = 0; i < kM * kN; ++i) {
      double sum = 0;
      for (int k = 0; k < kK; ++k) sum += float(a[i / kN * kK + k]) * float(b[i % kN * kK + k]);
      wrong += !(std::abs(static_cast<float*>(out.data)[i] - kCap * std::tanh(sum / kCap)) < 1e-5);
    }
    std::printf("%s: %d wrong\n", name, wrong);
    is_right &= wrong == 0;
  }
  return is_right ? 0 : 1;
}
