#include "kernels/core/linear_epilogue.cuh"
#include "kernels/gemm/hopper/dense_scheduler.cuh"
#include "kernels/gemm/hopper/fp32_loop.cuh"
#include "kernels/gemm/hopper/kernel.cuh"
#include "kernels/gemm/hopper/shifted.h"
#include "kernels/gemm/hopper/shifted_loop.cuh"
#include "kernels/gemm/hopper/shifted_producer.cuh"

namespace torch_ext::gemm::hopper {
namespace {

template <Math kMath, size_t kIndex = 0>
void launch_width(int cols, const KernelParams<Schedule, ShiftedParams>& params,
                  const Context& context) {
  constexpr int kCols = shifted_cols(kMath)[kIndex];
  if constexpr (kIndex + 1 < shifted_cols(kMath).size()) {
    if (cols != kCols) return launch_width<kMath, kIndex + 1>(cols, params, context);
  }
  using Loop = std::conditional_t<kMath == Math::Fp32, Fp32Loop<kMmaRows, kCols, true>,
                                  ShiftedLoop<kMath, kCols>>;
  launch_gemm<DenseScheduler, ShiftedProducer<kMath>, Loop, LinearEpilogue<float>>(
      params, params.scheduler.workers.value(), context);
}

}  // namespace

void launch_shifted(Math math, ConsumerShape shape, const ShiftedParams& producer,
                    const DenseParams& params, const Context& context) {
  const auto launch = math == Math::Fp16   ? launch_width<Math::Fp16>
                      : math == Math::Bf16 ? launch_width<Math::Bf16>
                      : math == Math::Tf32 ? launch_width<Math::Tf32>
                                           : launch_width<Math::Fp32>;
  launch(shape.cols, {producer, params.block, params.scheduler, params.result}, context);
}

}  // namespace torch_ext::gemm::hopper
