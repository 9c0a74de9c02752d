// The persistent, warp-specialised GEMM kernel: one producer warpgroup and two consumers.
// No block waits for one outside its cluster, so it finishes however few SMs it is given.
#pragma once

#include "kernels/core/launch.cuh"
#include "kernels/gemm/hopper/accumulator_tile.cuh"
#include "kernels/gemm/hopper/cluster_sum.cuh"
#include "kernels/gemm/hopper/policies.cuh"
#include "kernels/gemm/hopper/tile_ring.cuh"

namespace torch_ext::gemm::hopper {

template <Scheduler S, Producer P>
using ParamsFor = KernelParams<typename S::Params, typename P::Params>;

template <Epilogue E, class Params>
TX_DEVICE E make_epilogue(const Params& params) {
  if constexpr (HasOwnParams<E>) {
    return E(params.result.output, params.epilogue);
  } else {
    return E(params.result.output);
  }
}

template <Scheduler S>
TX_DEVICE void schedule_tiles(const typename S::Params& params) {
  S scheduler(params);
  TileRing ring;
  int starts = 0;
  for (WorkTile tile = ring.wait(); !tile.is_last; ring.publish(tile)) {
    if (tile.reports_start) {
      wait_for_previous_kernel();
      TileRing::started().wait(starts++ % 2);
      scheduler.on_start();
    }
    ring.pass();
    tile = scheduler.next();
  }
}

// Where no warp is left for the scheduler, the first loader runs it between its tiles.
template <Scheduler S, Producer P, Math kMath>
TX_DEVICE void load_tiles(const ParamsFor<S, P>& params, const Pipeline& pipeline, int warp) {
  const bool is_first = warp == first_loader(kMath);
  const bool schedules = first_loader(kMath) == 0 && is_first;
  const P producer(params.producer, params.block, warp);
  StageWriter stages(pipeline);
  if (!ptx::elect_one()) return;
  S scheduler(params.scheduler);
  for (TileRing ring; const WorkTile& tile = ring.wait();) {
    const bool is_last = tile.is_last;
    const bool reports = is_first && tile.reports_start;
    producer.load(tile, stages, [&] {
      // As late as possible: all before it then runs beside the previous kernel.
      if (ring.count() == 0) wait_for_previous_kernel();
      if (reports) schedules ? scheduler.on_start() : TileRing::started().arrive();
    });
    if (is_last) break;
    ring.release_by_thread();
    if (schedules) ring.publish(scheduler.next());
  }
  if (is_first && params.block.cluster.size() > 1) stages.drain();
}

template <Scheduler S, Producer P, Math kMath>
TX_DEVICE void load_operand(const ParamsFor<S, P>& params, const Pipeline& pipeline, int warp) {
  if constexpr (TakesSegments<P>) {
    if (__builtin_expect(P::has_segments(params.producer, warp), 0)) {
      return load_tiles<S, typename P::InSegments, kMath>(params, pipeline, warp);
    }
  }
  load_tiles<S, P, kMath>(params, pipeline, warp);
}

// For a warp that loads with all of its threads. `copier.load` takes the tile from lane 0.
template <class Copier>
TX_DEVICE void copy_tiles(const Copier& copier, const Pipeline& pipeline) {
  StageWriter stages(pipeline);
  wait_for_previous_kernel();
  for (TileRing ring;; ring.release_by_warp()) {
    const WorkTile tile = ring.wait_by_warp();
    const bool is_last = from_lane_0(tile.is_last);
    if (from_lane_0(tile.k_blocks) > 0) copier.load(tile, stages);
    if (is_last) break;
  }
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
}

template <MainLoop L>
TX_DEVICE void convert_tiles(const BlockParams& block, Pipeline& pipeline, int converter) {
  const int boxes = block.converted_boxes;
  if (boxes == 0) return;
  wait_for_previous_kernel();  // Only to let the next one start.
  for (TileRing ring;; ring.release_by_warp()) {
    const WorkTile tile = ring.wait_by_warp();
#pragma unroll 1
    for (int left = from_lane_0(tile.k_blocks); left > 0; --left) {
      pipeline.wait_until_full();
      const int b = shared::kStages + pipeline.stage_offset() + block.b_offset;
      // The warps take boxes in turn, across stages too, so that a small tile still uses both.
      const int first_box = (converter + pipeline.stage() * boxes) % kConverterWarps;
#pragma unroll 1
      for (int box = first_box; box < boxes; box += kConverterWarps) L::convert(block, b, box);
      ptx::fence_for_tma();
      __syncwarp();
      pipeline.mark_converted();
      pipeline.advance();
    }
    if (from_lane_0(tile.is_last)) return;
  }
}

template <class E>
concept TakesPairs = E::kFactors == 2;

template <Epilogue E, bool kGrouped>
inline constexpr bool kMaySplit = !kGrouped && !HasOwnParams<E>;

template <MainLoop L, Epilogue E, bool kGrouped>
inline constexpr bool kMaySumInCluster =
    kMaySplit<E, kGrouped>&& L::kShape.may_sum_in_cluster(L::kMath);

template <MainLoop L, Epilogue E, bool kGrouped, class Params>
TX_DEVICE void consume_tiles(const Params& params, Pipeline& pipeline, int warp) {
  const BlockParams& block = params.block;
  const ResultParams& result = params.result;
  constexpr int kRows = L::kShape.rows;
  constexpr int kCols = L::kShape.cols;
  // A long epilogue runs ping-pong, and takes issue slots from the other consumer's main loop.
  constexpr int kLag = HasOwnParams<E> ? 0 : L::kLag;
  using Stored = std::conditional_t<traits_of(L::kMath).has_scales(), Either16Bits,
                                    TypeOf<traits_of(L::kMath).stored>>;
  const int consumer = warp / kWarpgroupWarps;
  const int first_row = block.pingpong ? 0 : consumer * kRows;
  using Mover = ResultMover<Stored, kRows, kCols, kGrouped, TakesPairs<E>>;
  const int cols = Narrows<L> ? block.tile_cols : kCols;
  Mover mover(result, warp, cols);
  wait_for_previous_kernel();
  const E epilogue = make_epilogue<E>(params);

  for (TileRing ring;; ring.release_by_warp()) {
    const WorkTile tile = ring.wait_by_warp();
    const int k_blocks = from_lane_0(tile.k_blocks);
    if (k_blocks == 0) break;
    if (block.pingpong && ring.count() % kConsumers != consumer) {
      if (from_lane_0(tile.is_last)) break;
      pipeline.skip(k_blocks);
      continue;
    }
    ConsumerTile own(tile, first_row);
    // Half of the groups end before a consumer's rows. Only a reader holds a stage for converters.
    if (kGrouped && !traits_of(L::kMath).converts && own.row >= own.row_end) {
      pass_k_blocks(pipeline, k_blocks,
                    Turn<kLag>(block, pipeline, consumer, ring.count(), k_blocks));
      if (own.is_last) break;
      continue;
    }
    const ClusterSum slices(block, warp);
    const bool owns_rows = !kMaySumInCluster<L, E, kGrouped> || slices.owns_rows();
    if (own.partial == WorkTile::kWhole) mover.prefetch(own, owns_rows && epilogue.reads_c());

    Accumulators<kRows, kCols> accumulators;
    // To ptxas the first wgmma reads them, so unless they are set, no epilogue gets their
    // registers.
    if constexpr (HasOwnParams<E>) accumulators = {};
    const Turn<kLag> turn(block, pipeline, consumer, ring.count(), k_blocks);
    L::multiply(accumulators, block, pipeline, first_row, k_blocks, turn);

    // Read again, where no registers could hold it meanwhile.
    if constexpr (L::kShape.fills_registers_in_loop(L::kMath == Math::Fp8)) {
      own = ConsumerTile(ring.wait_by_warp(), first_row);
    }
    if constexpr (kMaySumInCluster<L, E, kGrouped>) {
      if (__builtin_expect(block.cluster_slices > 1, 0)) {
        slices.add(accumulators, cols,
                   own.row + mover.first_row(0) < own.row_end && own.col < own.col_end);
        // The other warps store nothing, but help to spread the bias.
        if (!owns_rows) own.row_end = 0;
      }
    }
    if (kMaySplit<E, kGrouped> && own.partial != WorkTile::kWhole) {
      const int rows = (block.pingpong ? 1 : kConsumers) * kRows;
      mover.store_partial(accumulators, own, result.partials + own.partial * int64_t{rows * cols},
                          first_row, rows);
    } else if (own.col < own.col_end) {
      AccumulatorTile<kRows, kCols, Mover> values(accumulators, own, mover);
      epilogue(values);
    }
    if constexpr (HasOwnParams<E> || (Narrows<L> && L::kShape.fills_registers())) {
      own.is_last = from_lane_0(ring.wait_by_warp().is_last);
    }
    if (own.is_last) break;
  }
  mover.end();
}

template <MainLoop L>
inline constexpr int kBlocksPerSm = L::kShape.may_be_compact(L::kMath) ? 2 : 1;

template <Producer P, MainLoop L>
inline constexpr bool kCopiesByWarp = CopiesByWarp<P>&& L::kShape.may_gather();

template <Scheduler S, Producer P, MainLoop L, Epilogue E,
          std::derived_from<ParamsFor<S, P>> Params>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm<L>)
    gemm_kernel(const __grid_constant__ Params params) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  // The shuffle tells the compiler that the index is the same across the warp.
  const int warp = from_lane_0(threadIdx.x / kWarpSize);
  const BlockParams& block = params.block;
  const ResultParams& result = params.result;

  Pipeline pipeline(block, kMaySumInCluster<L, E, S::kGrouped>);
  P::prefetch(params.producer, warp);
  if (warp == 2 && (result.out_by_vector || result.stores_transposed)) {
    ptx::prefetch_tensor_map(result.maps[0]);
  }
  if (warp == 3 && result.out_by_vector && result.output.pre_activation) {
    ptx::prefetch_tensor_map(result.maps[1]);
  }
  if (ptx::elect_one()) {
    if (warp == 0) {
      TileRing::put_first(S(params.scheduler).first());
    } else {
      pipeline.set_up(warp - 1, kWarps - 1, traits_of(L::kMath).converts);
      if (warp >= kWarpgroupWarps) TileRing::set_up(block, warp - kWarpgroupWarps);
      if (warp == kWarpgroupWarps - 1) S::set_up(params.scheduler);
      if (kMaySumInCluster<L, E, S::kGrouped> && warp == 1 && block.cluster_slices > 1) {
        ClusterSum::set_up(block);
      }
      ptx::fence_barrier_init();
    }
  }
  __syncthreads();
  if (block.launched_cluster_size() > 1) ptx::cluster_sync();

  constexpr int kProducerRegisters = kCopiesByWarp<P, L> ? 72 : L::kProducerRegisters;
  if (warp < kWarpgroupWarps) {
    ptx::shrink_registers<kProducerRegisters>();
    if constexpr (traits_of(L::kMath).converts) {
      if (warp % 2 == 1) convert_tiles<L>(block, pipeline, warp / 2);
    }
    if (warp < first_loader(L::kMath)) {
      if (ptx::elect_one()) schedule_tiles<S>(params.scheduler);
    } else if (P::takes_part(params.producer, warp)) {
      load_operand<S, P, L::kMath>(params, pipeline, warp);
    } else if constexpr (kCopiesByWarp<P, L>) {
      if (P::copies(params.producer)) copy_tiles(P::copier(params.producer, block, warp), pipeline);
    } else if constexpr (traits_of(L::kMath).has_scales()) {
      copy_tiles(typename L::template Copier<S::kGrouped>(block), pipeline);
    }
    // The next kernel may start only when every warp has said so.
    __syncwarp();
    wait_for_previous_kernel();
  } else {
    // Together the roles keep all the registers that the block starts with.
    constexpr int kOfBlock = 65536 / kBlocksPerSm<L> / kThreads / 8 * 8 * (1 + kConsumers);
    ptx::grow_registers<(kOfBlock - kProducerRegisters) / kConsumers / 8 * 8>();
    consume_tiles<L, E, S::kGrouped>(params, pipeline, warp - kWarpgroupWarps);
  }
#else
  __trap();
#endif
}

template <Scheduler S, Producer P, MainLoop L, Epilogue E, class Params>
void launch_gemm(const Params& params, int workers, const Context& context) {
  constexpr auto kKernel = gemm_kernel<S, P, L, E, Params>;
  allow_shared_memory<kKernel>(shared::kMaxBytes, context);
  const BlockParams& block = params.block;
  launch(
      kKernel,
      {workers * block.cluster.size(), kThreads,
       shared::kStages + block.stages.value() * block.stage_bytes, block.launched_cluster_size()},
      params, context);
}

}  // namespace torch_ext::gemm::hopper
