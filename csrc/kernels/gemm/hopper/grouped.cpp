// Turns a grouped problem into kernel parameters and launches.
#include "kernels/gemm/hopper/grouped.h"

#include "kernels/gemm/hopper/run.h"
#include "kernels/gemm/pack.h"

namespace torch_ext::gemm::hopper {
namespace {

// Gives the operand a second axis along the sum, which the tile sets to its group's first row. What
// lies before that row is then out of bounds, and TMA fills in zeros.
void add_axis_of_starts(Operand& operand) {
  operand.view.stride.inner = operand.view.stride.col;
  operand.size.inner = operand.size.col;
}

GatherJob gather_job(const Problem& problem, const Plan& plan) {
  const bool is_of_b = problem.b.index != nullptr;
  const Operand& operand = is_of_b ? problem.b : problem.a;
  const MatrixView rows = operand.storage();
  return {operand.index,
          static_cast<const char*>(rows.data),
          static_cast<unsigned>(rows.stride.row * size_of(rows.dtype)),
          static_cast<int>(operand.storage_size().col),
          is_of_b,
          (is_of_b ? plan.tile_cols() : plan.tile_rows()) / kMmaRows};
}

int64_t mean_length(const Groups& groups) {
  return std::max<int64_t>(groups.length / std::max<int64_t>(groups.count, 1), 1);
}

GroupSchedule allocate_schedule(const Problem& problem, const Groups& groups, const Plan& plan,
                                Context& context) {
  // Each group may end in a partial tile, and so may the rows before and after them all.
  const int64_t height = int64_t{plan.tile_rows()} * plan.cluster_rows;
  const int64_t most_rows = std::min(groups.length / height + groups.count + 2, groups.length);
  Coord size = problem.size;
  if (!groups.cut_sum) size.row = most_rows * height;
  const int64_t k = groups.cut_sum ? mean_length(groups) : problem.k();
  const int k_blocks = static_cast<int>(ceil_div(k, block_k(math_of(problem))));
  const int64_t spans = groups.cut_sum ? groups.count : most_rows * plan.cluster_rows;
  Schedule most = make_schedules(plan, size, k_blocks, context.sm_count()).front();
  if (!groups.cut_sum) most.order.tile_rows = 1;
  if (most.needs_counter()) most.counter = context.allocate_array<unsigned>(1);
  return {most, context.allocate_array<TileCount>(1), context.allocate_array<Span>(spans),
          groups.cut_sum, groups.on_blocks};
}

}  // namespace

void orient_for_groups(Problem& problem, const Groups& groups) {
  problem.a.needed_k_major = !groups.cut_sum;
  if (groups.cut_sum) problem.b.needed_k_major = false;
}

Shape grouped_shape(const Problem& problem, const Groups& groups, const Context& context) {
  Shape shape = shape_of(problem, /*split_k=*/1, context);
  shape.has_tile = group_tile;
  shape.keeps_operands = true;
  if (groups.cut_sum) {
    shape.k = mean_length(groups);
  } else {
    shape.batch = std::clamp<int64_t>(groups.count, 1, groups.length);
    shape.m = mean_length(groups);
    shape.has_uneven_rows = groups.count > 1;
  }
  return shape;
}

GroupedParams prepare_grouped(Problem problem, const Groups& groups, const Plan& plan,
                              Context& context) {
  const bool is_scaled = is_fp8(problem.a.view.dtype);
  if (is_scaled && groups.cut_sum && !groups.on_blocks) {
    for (Operand* operand : {&problem.a, &problem.b}) pack_fp8(*operand, &groups, context);
  }
  pack_operands(problem, !problem.a.is_aligned(), !problem.b.is_aligned(), context);
  if (groups.cut_sum && !is_scaled) {
    add_axis_of_starts(problem.a);
    add_axis_of_starts(problem.b);
  }
  const GroupSchedule schedule = allocate_schedule(problem, groups, plan, context);
  cut_groups(groups, schedule, plan.tile_rows(), context);
  const DenseParams dense = make_params(problem, plan, context);
  return {{dense.producer, gather_job(problem, plan), groups.cut_sum},
          dense.block,
          schedule,
          dense.result};
}

}  // namespace torch_ext::gemm::hopper
