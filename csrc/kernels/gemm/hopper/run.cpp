// Turns a problem and a plan into kernel parameters and launches.
#include "kernels/gemm/hopper/run.h"

#include <algorithm>

#include "kernels/gemm/compiled_epilogue.h"
#include "kernels/gemm/hopper/counters.h"
#include "kernels/gemm/hopper/tensor_map.h"
#include "kernels/gemm/pack.h"

namespace torch_ext::gemm::hopper {
namespace {

// Fills the operand's tensor map and its jobs; returns its bytes in a stage.
int describe_operand(const Operand& operand, size_t index, int tile_rows, int receivers,
                     int stage_offset, Math math, DenseParams& params, const Context& context) {
  const MathTraits traits = traits_of(math);
  const bool k_major = operand.k_major();
  const int bytes = operand_stage_bytes(tile_rows, k_major, math);
  const int side = block_k(math);
  const int squares =
      static_cast<int>(ceil_div(std::min<int64_t>(tile_rows, operand.size.row), side));
  const int boxes = k_major ? 1 : squares;
  // The consumers convert a themselves, in registers.
  if (index == 1 && traits.converts && (traits.pieces > 1 || !k_major)) {
    params.block.converted_boxes = squares;
  }
  // TMA fills rows past the edge more slowly than it loads real ones, so a box stops at the edge
  // where it can. The rest of the stage is stale, and feeds only results that are never stored.
  const int64_t needed_rows = round_up(operand.size.row, receivers > 1 ? 8 * receivers : 1);
  const int loaded_rows =
      k_major ? static_cast<int>(std::min<int64_t>(tile_rows, needed_rows)) : side;
  const int box_rows = loaded_rows / receivers;
  params.producer.maps[index] = make_tensor_map(operand.storage(), operand.storage_size(), box_rows,
                                                context, math == Math::Tf32);
  for (int job = 0, first_box = 0; first_box < boxes; ++job) {
    const int count = std::min(ceil_div(boxes, traits.loaders_per_operand()), boxes - first_box);
    params.producer.jobs[2 * index + job] = {
        .boxes = count,
        .multicast_rows = receivers > 1 ? box_rows : 0,
        .k_major = k_major ? 1 : 0,
        .outer_step = operand.size.outer > 1 ? 1 : 0,
        .inner_step = operand.size.inner > 1 ? 1 : 0,
        .first_row = first_box * side,
        .stage_offset = stage_offset + first_box * side * kBlockKBytes,
        .bytes = count * loaded_rows * kBlockKBytes};
    ++params.block.loaders;
    first_box += count;
  }
  return bytes;
}

DenseParams make_params(const Problem& problem, const Plan& plan, const Context& context) {
  const auto& [size, a, b, output, epilogue, allow_tf32] = problem;
  const Math math = math_of(problem);
  DenseParams params{};
  const int a_bytes =
      describe_operand(a, 0, plan.tile_rows(), plan.cluster_cols, 0, math, params, context);
  const int b_bytes =
      describe_operand(b, 1, plan.tile_cols(), plan.cluster_rows, a_bytes, math, params, context);
  BlockParams& block = params.block;
  block.cluster = {plan.cluster_rows, plan.cluster_cols};
  block.stage_bytes = stage_bytes(a_bytes, b_bytes, math);
  block.stages = Divisor(plan.stages(block.stage_bytes));
  block.b_offset = a_bytes;
  block.a_k_major = a.k_major();
  block.b_k_major = b.k_major();
  block.pingpong = plan.pingpong;
  ResultParams& result = params.result;
  result.output = output;
  result.c_by_vector = output.c.has_whole_vectors(size.col);
  result.out_by_vector = output.out.has_whole_vectors(size.col);
  if (result.out_by_vector) {
    result.maps[0] = make_tensor_map(output.out, size, kStripRows, context);
    if (output.pre_activation) {
      result.maps[1] = make_tensor_map(output.pre_activation, size, kStripRows, context);
    }
  }
  return params;
}

Schedule with_counter(Schedule schedule, const Context& context) {
  if (!schedule.needs_counter()) return schedule;
  schedule.counter = counter_for(context);
  // Without one, each worker's own claim reaches to the end.
  if (schedule.counter == nullptr) schedule.set_claim_length(schedule.items);
  return schedule;
}

}  // namespace

Math math_of(const Problem& problem) {
  const DType dtype = problem.a.view.dtype;
  if (dtype != DType::Float) return dtype == DType::Half ? Math::Fp16 : Math::Bf16;
  return problem.allow_tf32 ? Math::Tf32 : Math::Fp32;
}

// The pre-activation and the addresses are left out, so that training and inference give the same
// bits, wherever the tensors lie.
Shape shape_of(Problem problem, int split_k, const Context& context) {
  problem.a.view.data = problem.b.view.data = problem.output.out.data = nullptr;
  const auto& [size, a, b, output, epilogue, allow_tf32] = problem;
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
          size_of(output.out.dtype),
          output.c ? size_of(output.c.dtype) : 0,
          split_k,
          context.sm_count(),
          math_of(problem),
          is_smooth(output.activation),
          context.leaves_sms(),
          epilogue->has_tile};
}

void run(Problem problem, const Plan& plan, Context& context) {
  pack_operands(problem, !problem.a.is_aligned(), !problem.b.is_aligned(), context);
  const Problem oriented = plan.swapped ? problem.swapped() : problem;
  const Math math = math_of(problem);
  const int k_blocks = static_cast<int>(ceil_div(problem.k(), block_k(math)));
  const auto schedules = make_schedules(plan, oriented.size, k_blocks, context.sm_count());
  DenseParams params = make_params(oriented, plan, context);
  // The first round is the largest.
  const Schedule& first = schedules.front();
  if (first.split_tiles > 0) {
    params.result.partials =
        context.allocate_array<float>(first.partial(first.slots(), 0) * first.partial_floats());
  }
  for (const Schedule& schedule : schedules) {
    params.scheduler = with_counter(schedule, context);
    problem.epilogue->hopper_launch(math)(plan.consumer, params, context);
    if (schedule.split_tiles > 0) problem.epilogue->finish(params, context);
  }
}

}  // namespace torch_ext::gemm::hopper
