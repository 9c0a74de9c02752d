// Turns a problem and a plan into kernel parameters and launches.
#include "kernels/gemm/hopper/run.h"

#include <algorithm>

#include "kernels/gemm/hopper/params.h"
#include "kernels/gemm/hopper/tensor_map.h"

namespace torch_ext::gemm::hopper {
namespace {

OperandLoad describe_load(const Operand& operand, int tile_rows, bool multicast, int stage_offset) {
  const bool k_major = operand.k_major();
  return {.k_major = k_major,
          .multicast = multicast,
          .outer_step = operand.size.outer > 1 ? 1 : 0,
          .inner_step = operand.size.inner > 1 ? 1 : 0,
          .boxes = k_major ? 1 : ceil_div(tile_rows, kMmaRows),
          .box_rows = (k_major ? tile_rows : kBlockK) / (multicast ? 2 : 1),
          .stage_offset = stage_offset};
}

bool has_whole_vectors(const MatrixView& matrix, int64_t cols) {
  return matrix.has_aligned_rows(cols) && cols * size_of(matrix.dtype) % kVectorBytes == 0;
}

KernelParams make_params(const Problem& problem, const Plan& plan, const Context& context) {
  const auto& [size, a, b, output] = problem;
  const int a_bytes = operand_stage_bytes(plan.tile_rows(), a.k_major());
  KernelParams params{};
  params.a = describe_load(a, plan.tile_rows(), plan.cluster_cols > 1, 0);
  params.b = describe_load(b, plan.tile_cols(), plan.cluster_rows > 1, a_bytes);
  params.a_map =
      make_tensor_map(a.storage(), a.storage_size(), params.a.box_rows, kBlockK, context);
  params.b_map =
      make_tensor_map(b.storage(), b.storage_size(), params.b.box_rows, kBlockK, context);
  params.output = output;
  params.rows = static_cast<int>(size.row);
  params.cols = static_cast<int>(size.col);
  params.stage_bytes = a_bytes + operand_stage_bytes(plan.tile_cols(), b.k_major());
  params.stages = std::min(kPipelineBytes / params.stage_bytes, plan.max_stages);
  params.prefetch = plan.prefetch;
  params.pingpong = plan.pingpong;

  // TMA clips a piece at the result's edge, but not at the edge of a tile narrower than a piece.
  params.out_by_tma = has_whole_vectors(output.out, size.col) &&
                      (plan.tile_cols() % kPieceCols == 0 || size.col <= plan.tile_cols());
  if (params.out_by_tma) {
    params.out_map = make_tensor_map(output.out, size, kPieceRows, kPieceCols, context);
  }
  params.c_by_vector = output.c.dtype == output.out.dtype && has_whole_vectors(output.c, size.col);
  return params;
}

}  // namespace

void run(const Problem& problem, const Plan& plan, Context& context) {
  const Problem oriented = plan.swapped ? problem.swapped() : problem;
  const auto schedules = make_schedules(plan, oriented.size, oriented.k(), context.sm_count());
  KernelParams params = make_params(oriented, plan, context);
  // The first round is the largest.
  const Schedule& first = schedules.front();
  if (first.split_tiles > 0) {
    params.partials = context.allocate_array<float>(first.partial_offset(first.slots(), 0));
  }
  const auto launch = problem.a.view.dtype == DType::Half ? launch_fp16 : launch_bf16;
  for (const Schedule& schedule : schedules) {
    params.schedule = schedule;
    launch(plan.consumer, params, context);
    if (schedule.split_tiles > 0) finish_split_tiles(params, context);
  }
}

}  // namespace torch_ext::gemm::hopper
