// Turns a problem and a plan into kernel parameters and launches.
#include "kernels/gemm/hopper/run.h"

#include <algorithm>

#include "kernels/gemm/hopper/params.h"
#include "kernels/gemm/hopper/tensor_map.h"
#include "kernels/gemm/pack.h"

namespace torch_ext::gemm::hopper {
namespace {

// Fills the operand's tensor map and its two jobs; returns its bytes in a stage.
int describe_operand(const Operand& operand, size_t index, int tile_rows, int sharers,
                     int stage_offset, KernelParams& params, const Context& context) {
  const bool k_major = operand.k_major();
  const int bytes = operand_stage_bytes(tile_rows, k_major);
  const int boxes = k_major ? 1 : bytes / kBoxBytes;
  // TMA fills rows past the edge more slowly than it loads real ones, so a box stops at the edge
  // where it can. The rest of the stage is stale, and feeds only results that are never stored.
  const int64_t needed_rows = round_up(operand.size.row, sharers > 1 ? 8 * sharers : 1);
  const int loaded_rows =
      k_major ? static_cast<int>(std::min<int64_t>(tile_rows, needed_rows)) : kBlockK;
  const int box_rows = loaded_rows / sharers;
  params.operand_maps[index] =
      make_tensor_map(operand.storage(), operand.storage_size(), box_rows, context);
  for (int job = 0, first_box = 0; first_box < boxes; ++job) {
    const int count = std::min(ceil_div(boxes, 2), boxes - first_box);
    params.jobs[2 * index + job] = {.boxes = count,
                                    .multicast_rows = sharers > 1 ? box_rows : 0,
                                    .k_major = k_major ? 1 : 0,
                                    .outer_step = operand.size.outer > 1 ? 1 : 0,
                                    .inner_step = operand.size.inner > 1 ? 1 : 0,
                                    .first_row = first_box * kMmaRows,
                                    .stage_offset = stage_offset + first_box * kBoxBytes,
                                    .bytes = count * loaded_rows * kBlockKBytes};
    ++params.active_jobs;
    first_box += count;
  }
  return bytes;
}

KernelParams make_params(const Problem& problem, const Plan& plan, const Context& context) {
  const auto& [size, a, b, output] = problem;
  KernelParams params{};
  const int a_bytes =
      describe_operand(a, 0, plan.tile_rows(), plan.cluster_cols, 0, params, context);
  const int b_bytes =
      describe_operand(b, 1, plan.tile_cols(), plan.cluster_rows, a_bytes, params, context);
  params.output = output;
  params.rows = static_cast<int>(size.row);
  params.cols = static_cast<int>(size.col);
  params.stage_bytes = a_bytes + b_bytes;
  params.stages = Divisor(plan.stages(params.stage_bytes));
  params.pingpong = plan.pingpong;
  params.c_by_vector = output.c.has_whole_vectors(size.col);
  params.out_by_vector = output.out.has_whole_vectors(size.col);
  if (params.out_by_vector) params.out_map = make_tensor_map(output.out, size, kStripRows, context);
  return params;
}

}  // namespace

Shape shape_of(const Problem& problem, int split_k, int sm_count) {
  const auto& [size, a, b, output] = problem;
  const auto traits = [](const Operand& operand) {
    const bool on_lines = operand.is_aligned() ? operand.storage().has_rows_on_lines()
                                               : packed_row_bytes(operand) % kLineBytes == 0;
    return OperandTraits{operand.k_major(), on_lines};
  };
  return {size.outer * size.inner,
          size.row,
          size.col,
          problem.k(),
          traits(a),
          traits(b),
          output.out.has_whole_vectors(size.col),
          size_of(output.out.dtype) + (output.c ? size_of(output.c.dtype) : 0),
          split_k,
          sm_count};
}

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
