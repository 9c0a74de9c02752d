// Runs softcap.cu in the Hopper kernel and as a pass, without PyTorch, and checks it.
#include <cublasLt.h>
#include <cuda_bf16.h>

#include <cmath>
#include <cstdio>
#include <vector>

#include "kernels/epilogues/launcher.h"

namespace torch_ext::epilogues {
void softcap(const Product& product, float cap, const __nv_bfloat16* gains, const MatrixView& out,
             Context& context);
}

using namespace torch_ext;
using Values = std::vector<__nv_bfloat16>;

// Its memory is never freed.
struct PlainContext : Context {
  explicit PlainContext(const cudaDeviceProp& properties) : Context(properties, 0, nullptr, 0) {
    cublasLtCreate(&handle);
  }

  void* allocate(size_t bytes) override {
    void* memory = nullptr;
    check_cuda(cudaMalloc(&memory, bytes));
    return memory;
  }

  cublasLtHandle_t cublas_handle() override { return handle; }

  cublasLtHandle_t handle = nullptr;
};

int main() {
  constexpr int kM = 200, kN = 320, kK = 320;
  constexpr float kCap = 30;
  cudaDeviceProp properties;
  check_cuda(cudaGetDeviceProperties(&properties, 0));
  PlainContext context(properties);
  Values a(kM * kK), b(kN * kK), gains(kN), result(kM * kN);
  for (int i = 0; i < kM * kK; ++i) a[i] = i * 7 % 11 - 5;
  for (int i = 0; i < kN * kK; ++i) b[i] = i * 3 % 13 - 6;
  for (int i = 0; i < kN; ++i) gains[i] = i % 5 - 2;
  const auto on_device = [&](const Values& x) {
    auto* copy = context.allocate_array<__nv_bfloat16>(x.size());
    check_cuda(cudaMemcpy(copy, x.data(), x.size() * sizeof(x[0]), cudaMemcpyDefault));
    return copy;
  };

  const Coord size{1, 1, kM, kN};
  const auto operand = [&](void* data, int rows) {
    return gemm::Operand({data, DType::BFloat16, {.row = kK, .col = 1}}, size, rows, kK);
  };
  const gemm::Problem problem{size, operand(on_device(a), kM), operand(on_device(b), kN)};
  const std::pair<const char*, gemm::Forced> paths[] = {
      {"fused", {.plan = gemm::Plan{.consumer = {64, 128}}}},
      {"after the Hopper kernel", {.plan = gemm::Plan{.consumer = {64, 64}}}},
      {"after cuBLAS", {.cublas = true}}};
  bool is_right = true;
  for (const auto& [name, forced] : paths) {
    const MatrixView out = allocate_matrix(size, DType::BFloat16, kLineBytes, context);
    epilogues::softcap({problem, forced}, kCap, on_device(gains), out, context);
    check_cuda(cudaMemcpy(result.data(), out.data, kM * kN * sizeof(result[0]), cudaMemcpyDefault));
    int wrong = 0;
    for (int i = 0; i < kM * kN; ++i) {
      float sum = 0;
      for (int k = 0; k < kK; ++k) sum += float(a[i / kN * kK + k]) * float(b[i % kN * kK + k]);
      const float exact = float(gains[i % kN]) * kCap * std::tanh(float(__nv_bfloat16(sum)) / kCap);
      wrong += !(std::abs(float(result[i]) - exact) <= std::abs(exact) / 250);
    }
    std::printf("%s: %d wrong\n", name, wrong);
    is_right &= wrong == 0;
  }
  return is_right ? 0 : 1;
}
