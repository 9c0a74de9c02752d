// The persistent, warp-specialised GEMM kernel: one producer warpgroup and two consumers.
// No block waits for one outside its cluster, so it finishes however few SMs it is given.
#pragma once

#include <atomic>
#include <utility>

#include "kernels/core/launch.cuh"
#include "kernels/gemm/hopper/converter.cuh"
#include "kernels/gemm/hopper/epilogue.cuh"
#include "kernels/gemm/hopper/loader.cuh"

namespace torch_ext::gemm::hopper {

// Registers for each thread of a role. Together they are all that the block starts with.
template <Math kMath, int kRows, int kCols>
struct RegisterBudget {
  static constexpr int kBlocksPerSm =
      kMath == Math::Half && ConsumerShape{kRows, kCols}.is_narrow() ? 2 : 1;
  static constexpr int kProducer = kMath == Math::Tf32                             ? 88
                                   : kMath == Math::Fp32                           ? 72
                                   : ConsumerShape{kRows, kCols}.fills_registers() ? 24
                                                                                   : 40;
  static constexpr int kConsumer = kBlocksPerSm == 2 ? 96 : (504 - kProducer) / kConsumers;
};

struct BlockId {
  int worker;
  int rank;  // Within the cluster.
};

template <Math kMath>
TX_DEVICE void produce(const KernelParams& params, Pipeline& pipeline, BlockId block, int warp) {
  WorkQueue queue(params.schedule, block.worker);
  bool first = true;
  for (Work work; queue.next(work);) {
#pragma unroll 1
    for (int from = work.k_first, to = work.k_end; from < to; to = from, from = work.k_begin) {
      const BoxLoader<kMath> loader(params, warp, block.rank, work.tile, from, to);
      if (first) wait_for_previous_kernel();
      first = false;
      loader.load(pipeline);
    }
  }
  if (warp == 0 && params.schedule.order.cluster_size() > 1) pipeline.drain();
}

template <class T, Math kMath, int kRows, int kCols>
TX_DEVICE void consume(const KernelParams& params, Pipeline& pipeline, BlockId block, int warp) {
  // One consumer alone cannot fill the tensor cores with a small tile, or while it converts.
  constexpr int kLag = kMath == Math::Half && ConsumerShape{kRows, kCols}.is_medium() ? 3 : 0;
  const Schedule& schedule = params.schedule;
  const int consumer = warp / kWarpgroupWarps;
  const int first_row = params.pingpong ? 0 : consumer * kRows;
  WorkQueue queue(schedule, block.worker);
  bool first = true;
  Epilogue<T, kRows, kCols> epilogue(params, warp);

  Work work;
  for (unsigned index = 0; queue.next(work); ++index) {
    const int k_blocks = work.k_end - work.k_begin;
    if (params.pingpong && index % kConsumers != consumer) {
      pipeline.skip(k_blocks);
      continue;
    }
    TileOrigin origin = schedule.order.origin(work.tile, block.rank);
    origin.row += first_row;
    // As late as possible: all of the above then runs beside the previous kernel.
    if (first) {
      wait_for_previous_kernel();
      epilogue.read_scalars();
      first = false;
    }
    if (work.slot == Work::kWholeTile) epilogue.begin(origin);

    const Turn<kLag> turn(params, pipeline, consumer, k_blocks);
    Accumulators<kRows, kCols> accumulators;
    multiply_tile<T, kMath>(accumulators, params, pipeline, first_row, k_blocks, turn);

    if (work.slot == Work::kWholeTile) {
      epilogue.store(accumulators, origin);
    } else {
      float* partial = params.partials + schedule.partial_offset(work.slot, block.rank);
      epilogue.store_partial(accumulators, origin, partial + first_row * kCols);
    }
  }
  epilogue.end();
}

template <class T, Math kMath, int kRows, int kCols>
__global__ void __launch_bounds__(kThreads, RegisterBudget<kMath, kRows, kCols>::kBlocksPerSm)
    gemm_kernel(const __grid_constant__ KernelParams params) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  // The shuffle tells the compiler that the index is the same across the warp.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  const TileOrder& order = params.schedule.order;
  const BlockId block{order.cluster_of(blockIdx.x), order.rank_of(blockIdx.x)};

  Pipeline pipeline(params);
  if (warp < 2) ptx::prefetch_tensor_map(params.operand_maps[warp]);
  if (warp == 2 && params.out_by_vector) ptx::prefetch_tensor_map(params.out_maps[0]);
  if (warp == 3 && params.out_by_vector && params.output.pre_activation) {
    ptx::prefetch_tensor_map(params.out_maps[1]);
  }
  if (ptx::elect_one()) pipeline.init(warp, kMath);
  __syncthreads();
  if (order.cluster_size() > 1) ptx::cluster_sync();

  if (warp < kWarpgroupWarps) {
    ptx::shrink_registers<RegisterBudget<kMath, kRows, kCols>::kProducer>();
    if constexpr (kMath != Math::Half) {
      if (warp % 2 == 1) convert_stages<kMath, kCols>(params, pipeline, block.worker, warp / 2);
    }
    if (params.jobs[warp].boxes > 0 && ptx::elect_one())
      produce<kMath>(params, pipeline, block, warp);
    // The next kernel may start only when every warp has said so.
    __syncwarp();
    wait_for_previous_kernel();
  } else {
    ptx::grow_registers<RegisterBudget<kMath, kRows, kCols>::kConsumer>();
    consume<T, kMath, kRows, kCols>(params, pipeline, block, warp - kWarpgroupWarps);
  }
#else
  __trap();
#endif
}

template <class T, Math kMath, int kRows, int kCols>
void launch_shape(const KernelParams& params, const Context& context) {
  const auto kernel = gemm_kernel<T, kMath, kRows, kCols>;
  static std::atomic<uint64_t> prepared_devices = 0;
  const uint64_t device_bit = context.device() < 64 ? uint64_t{1} << context.device() : 0;
  if ((prepared_devices & device_bit) == 0) {
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    shared::kMaxBytes));
    prepared_devices |= device_bit;
  }
  const int cluster_size = params.schedule.order.cluster_size();
  launch(kernel,
         {params.schedule.workers * cluster_size, kThreads,
          shared::kStages + params.stages.value() * params.stage_bytes, cluster_size},
         params, context);
}

template <class T, Math kMath, size_t kIndex = 0>
void launch_kernel(ConsumerShape shape, const KernelParams& params, const Context& context) {
  constexpr ConsumerShape kShape = kConsumerShapes[kIndex];
  if constexpr (kShape.suits(kMath)) {
    if (shape == kShape) return launch_shape<T, kMath, kShape.rows, kShape.cols>(params, context);
  }
  if constexpr (kIndex + 1 < kConsumerShapes.size()) {
    launch_kernel<T, kMath, kIndex + 1>(shape, params, context);
  } else {
    throw std::logic_error("gemm: no kernel has this tile");
  }
}

}  // namespace torch_ext::gemm::hopper
