// The direct kernel: a block multiplies one slice of one tile with mma, from operands of any
// alignment. fp32 is multiplied in fp64, for which the tensor cores are as fast as plain fp32.
#include "kernels/core/ptx/mma.cuh"
#include "kernels/gemm/light/staged_operand.cuh"
#include "kernels/gemm/light/staged_result.cuh"

namespace torch_ext::gemm::light {
namespace {

constexpr int kMaxSharedBytes = 227 * 1024;

struct DirectParams {
  OperandLayout a, b;
  ResultLayout result;
  int m, n, k, slice_length, depth;
  int row_warps_log2, col_warps_log2, k_warps;
  Divisor slices, col_tiles, row_tiles, inner;
  int64_t outer;
};

// A warp's part of the tile.
template <class T, int kCols>
class WarpSums {
  static constexpr int kBands = kWarpRows / (2 * kLaneRows);
  static constexpr int kGroups = kCols / kLaneRows;

 public:
  TX_DEVICE void add_step(const StagedOperand<T>& a, const char* own_a, const StagedOperand<T>& b,
                          const char* own_b, int k) {
    const auto of_a = a.template read<2 * kBands>(own_a, k);
    const auto of_b = b.template read<kGroups>(own_b, k);
#pragma unroll
    for (int i = 0; i < kBands * kGroups; ++i) {
      ptx::mma<T>(sums_[i], of_a[i % kBands * 2], of_a[i % kBands * 2 + 1], of_b[i / kBands]);
    }
  }

  TX_DEVICE void write(Wide<T>* corner, int row_step, int col_step) const {
    Wide<T>* own =
        corner + lane_id() / kLaneDepth * row_step + lane_id() % kLaneDepth * 2 * col_step;
#pragma unroll
    for (int i = 0; i < kBands * kGroups; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int row = (i % kBands * 2 + j / 2) * kLaneRows;
        own[row * row_step + (i / kBands * kLaneRows + j % 2) * col_step] = sums_[i][j];
      }
    }
  }

 private:
  Fragment<Fragment<std::conditional_t<Float16<T>, float, double>, 4>, kBands * kGroups> sums_{};
};

TX_DEVICE void synchronise(int blocks) {
  if (blocks == 1) return __syncthreads();
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

template <class T, int kCols>
__global__ void __launch_bounds__(kMaxThreads, direct_blocks_per_sm(kCols, sizeof(T)))
    direct_kernel(const __grid_constant__ DirectParams params) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr int kStep = mma_depth(sizeof(T));
  extern __shared__ __align__(16) char shared[];
  const int tile = blockIdx.x / params.slices;
  const int slice = blockIdx.x % params.slices;
  const int line = tile / params.col_tiles;
  const int matrix = line / params.row_tiles;
  const int tile_rows = kWarpRows << params.row_warps_log2;
  const int tile_cols = kCols << params.col_warps_log2;
  const int first_row = line % params.row_tiles * tile_rows;
  const int first_col = tile % params.col_tiles * tile_cols;
  const int rows = min(params.m - first_row, tile_rows);
  const int cols = min(params.n - first_col, tile_cols);
  const int first_k = slice * params.slice_length;
  const int length = min(params.k - first_k, params.slice_length);
  Coord corner{matrix / params.inner, matrix % params.inner, first_row, first_col};
  StagedOperand<T> a(params.a, {corner.outer, corner.inner, first_row, first_k}, rows);
  StagedOperand<T> b(params.b, {corner.outer, corner.inner, first_col, first_k}, cols);

  const int warp = from_lane_0(threadIdx.x / kWarpSize);
  const int own_row = (warp * kWarpRows) & (tile_rows - 1);
  const int own_col = (warp >> params.row_warps_log2 & ((1 << params.col_warps_log2) - 1)) * kCols;
  const int k_warp = warp >> (params.row_warps_log2 + params.col_warps_log2);
  const bool has_results = own_row < rows && own_col < cols;
  const int own_a = a.own_offset(own_row);
  const int own_b = b.own_offset(own_col);
  const auto offset_of = [&](int stage) { return stage % kStages * params.b.end; };

  wait_for_previous_kernel();
  const LinearEpilogue<Wide<T>> epilogue(params.result.output);
  WarpSums<T, kCols> sums;
  // The first turns only load. After the barrier, no warp still reads the stage that is filled.
  int unloaded = length;
  int left = length;
#pragma unroll 1
  for (int turn = 0; left > 0; ++turn) {
    const bool multiplies = turn >= kStages - 1;
    if (multiplies) {
      ptx::wait_for_copies<kStages - 2>();
      __syncthreads();
    }
    if (unloaded > 0) {
      const uint32_t stage = ptx::shared_address(shared) + offset_of(turn);
      a.load(stage, min(unloaded, params.depth));
      b.load(stage, min(unloaded, params.depth));
      unloaded -= params.depth;
    }
    ptx::commit_copies();
    if (!multiplies) continue;
    const char* stage = shared + offset_of(turn + 1);
    const int depth = has_results ? min(left, params.depth) : 0;
#pragma unroll 1
    for (int k = k_warp * kStep; k < depth; k += params.k_warps * kStep) {
      sums.add_step(a, stage + own_a, b, stage + own_b, k);
    }
    left -= params.depth;
  }

  const ResultLayout& result = params.result;
  auto* const staged = reinterpret_cast<Wide<T>*>(shared);
  __syncthreads();
  sums.write(
      staged + k_warp * result.size + own_row * result.row_step() + own_col * result.col_step(),
      result.row_step(), result.col_step());
  if (params.k_warps > 1) {
    __syncthreads();
    add_tiles(staged, result.size, params.k_warps);
  }
  const bool is_partial = params.slices.value() > kMaxClusterSize;
  const int blocks = is_partial ? 1 : params.slices.value();
  if (is_partial) corner.outer += slice * params.outer;
  synchronise(blocks);
  if (result.is_plain && blocks == 1)
    return copy_tile<T>(result, staged, corner, {0, 0, rows, cols});
  store_tile<run_length(sizeof(T))>(result, epilogue, staged, corner, {0, 0, rows, cols},
                                    is_partial ? 0 : slice, blocks);
  // Shared memory must outlive the other blocks' reads.
  if (blocks > 1) synchronise(blocks);
#else
  __trap();
#endif
}

template <class T, size_t kIndex = 0>
void launch_width(int cols, const LaunchShape& shape, const DirectParams& params,
                  const Context& context) {
  if constexpr (kIndex < kWarpCols.size()) {
    if constexpr (has_warp_cols(kWarpCols[kIndex], sizeof(T))) {
      if (cols != kWarpCols[kIndex])
        return launch_width<T, kIndex + 1>(cols, shape, params, context);
      constexpr auto kKernel = direct_kernel<T, kWarpCols[kIndex]>;
      allow_shared_memory<kKernel>(kMaxSharedBytes, context);
      launch(kKernel, shape, params, context);
    }
  }
}

}  // namespace

void launch_direct(const Problem& problem, const Plan& plan, const Context& context) {
  const Coord& size = problem.size;
  const Shape shape = shape_of(problem, Path::Direct, context);
  const Staging staging(shape, plan);
  const int threads = plan.warps() * kWarpSize;
  const OperandLayout a(problem.a, staging.a, plan.tile_rows(), threads, 0);
  const auto divisor = [](int64_t value) { return Divisor(static_cast<int>(value)); };
  const DirectParams params{a,
                            {problem.b, staging.b, plan.tile_cols(), threads, a.end},
                            {problem, plan},
                            static_cast<int>(size.row),
                            static_cast<int>(size.col),
                            static_cast<int>(problem.k()),
                            static_cast<int>(plan.slice_length(problem.k(), shape.bytes)),
                            staging.depth,
                            std::countr_zero(0U + plan.row_warps),
                            std::countr_zero(0U + plan.col_warps),
                            plan.k_lanes,
                            Divisor(plan.slices),
                            divisor(ceil_div(size.col, plan.tile_cols())),
                            divisor(ceil_div(size.row, plan.tile_rows())),
                            divisor(size.inner),
                            size.outer};
  const int sum_bytes = plan.k_lanes * params.result.size * std::max(shape.bytes, 4);
  const LaunchShape launch_shape{plan.count_tiles(shape.product) * plan.slices, threads,
                                 std::max(staging.stages * params.b.end, sum_bytes),
                                 plan.slices <= kMaxClusterSize ? plan.slices : 1};
  visit_floating(problem.a.view.dtype, [&]<class T>(Type<T>) {
    launch_width<T>(plan.cols, launch_shape, params, context);
  });
}

}  // namespace torch_ext::gemm::light
