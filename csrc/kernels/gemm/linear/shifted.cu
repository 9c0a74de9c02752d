#include "kernels/core/linear_epilogue.cuh"
#include "kernels/gemm/hopper/dense_scheduler.cuh"
#include "kernels/gemm/hopper/kernel.cuh"
#include "kernels/gemm/hopper/shifted.h"
#include "kernels/gemm/hopper/shifted_loop.cuh"
#include "kernels/gemm/hopper/shifted_producer.cuh"

namespace torch_ext::gemm::hopper {
namespace {

template <Math kMath, size_t kIndex = 0>
void launch_width(int cols, const KernelParams<Schedule, ShiftedParams>& params,
                  const Context& context) {
  if constexpr (kIndex + 1 < kShiftedCols.size()) {
    if (cols != kShiftedCols[kIndex]) return launch_width<kMath, kIndex + 1>(cols, params, context);
  }
  launch_gemm<DenseScheduler, ShiftedProducer<kMath>, ShiftedLoop<kMath, kShiftedCols[kIndex]>,
              LinearEpilogue<float>>(params, params.scheduler.workers.value(), context);
}

}  // namespace

void launch_shifted(Math math, ConsumerShape shape, const ShiftedParams& producer,
                    const DenseParams& params, const Context& context) {
  const auto launch = math == Math::Fp16 ? launch_width<Math::Fp16> : launch_width<Math::Bf16>;
  launch(shape.cols, {producer, params.block, params.scheduler, params.result}, context);
}

}  // namespace torch_ext::gemm::hopper
