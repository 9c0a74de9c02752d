// Turns a problem and a plan into kernel parameters and launches.
#include "kernels/gemm/hopper/run.h"

#include <algorithm>
#include <bit>

#include "kernels/gemm/hopper/counters.h"
#include "kernels/gemm/hopper/shifted.h"
#include "kernels/gemm/hopper/tensor_map.h"
#include "kernels/gemm/linear/launch.h"
#include "kernels/gemm/pack.h"

namespace torch_ext::gemm::hopper {
namespace {

// The blocks in a row of the cluster need the same a, and those in a column the same b.
unsigned multicast_by_rank(const Cluster& cluster, bool is_b) {
  const auto group_of = [&](int rank) {
    return is_b ? cluster.col_of(rank) : cluster.row_of(rank);
  };
  unsigned bytes = 0;
  for (int rank = 0; rank < cluster.size(); ++rank) {
    unsigned byte = (is_b ? cluster.row_of(rank) : cluster.col_of(rank)) << 4;
    for (int other = 0; other < cluster.size(); ++other) {
      if (group_of(other) == group_of(rank)) byte |= 1 << other;
    }
    bytes |= byte << 8 * rank;
  }
  return bytes;
}

SegmentTable describe_segments(const Operand& operand, Math math) {
  SegmentTable table{.across = operand.across, .is_paired = operand.is_paired};
  std::ranges::fill(table.k_blocks, std::numeric_limits<int>::max());
  std::ranges::fill(table.rows, std::numeric_limits<int>::max());
  for (int k = 0; k < operand.along_k(); ++k) {
    table.k_blocks[k] = static_cast<int>(operand.first_k_of(k) / block_k(math));
  }
  for (int n = 0; n < operand.across; ++n)
    table.rows[n] = static_cast<int>(operand.first_row_of(n));
  return table;
}

// Makes the operand's tensor maps, and one job that loads all of its boxes.
LoadJob describe_operand(const Operand& operand, bool is_b, int tile_rows, Math math,
                         DenseParams& params, const Context& context) {
  const MathTraits traits = traits_of(math);
  const Cluster& cluster = params.block.cluster;
  const int receivers = is_b ? cluster.rows : cluster.cols;
  const bool k_major = operand.k_major();
  const int side = traits.block_k();
  const int squares =
      static_cast<int>(ceil_div(std::min<int64_t>(tile_rows, operand.size.row), side));
  const bool is_one_box = k_major && operand.across == 1;
  const int boxes = operand.is_paired ? 2 : is_one_box ? 1 : squares;
  // The consumers convert a themselves, in registers.
  if (is_b && traits.converts && (traits.pieces > 1 || !k_major)) {
    params.block.converted_boxes = squares;
  }
  // TMA fills rows past the edge more slowly than it loads real ones, so a box stops at the edge
  // where it can. The rest of the stage is stale, and feeds only results that are never stored.
  const bool takes_eights = receivers > 1 || (is_b && params.result.output.pads_rows);
  const int64_t needed_rows = round_up(operand.size.row, takes_eights ? 8 * receivers : 1);
  const int loaded_rows = operand.is_paired ? tile_rows / 2
                          : is_one_box ? static_cast<int>(std::min<int64_t>(tile_rows, needed_rows))
                                       : side;
  const int box_rows = loaded_rows / receivers;
  const auto maps = std::max<int>(static_cast<int>(operand.segments.size()), 1);
  for (int i = 0; i < maps; ++i) {
    const Operand& segment = maps > 1 ? operand.segments[i] : operand;
    params.producer.maps[2 * i + (is_b ? 1 : 0)] = make_tensor_map(
        segment.storage(), segment.storage_size(), {box_rows}, context, math == Math::Tf32);
  }
  if (maps > 1) params.producer.segments[is_b ? 1 : 0] = describe_segments(operand, math);
  return {.boxes = boxes,
          .is_of_b = is_b ? 1 : 0,
          .multicast_rows = receivers > 1 ? box_rows : 0,
          .multicast_by_rank = multicast_by_rank(cluster, is_b),
          .x_step = k_major ? side : 0,
          .y_step = k_major ? 0 : side,
          .outer_step = operand.size.outer > 1 ? 1 : 0,
          .inner_step = operand.size.inner > 1 ? 1 : 0,
          .first_row = 0,
          .stage_offset = is_b ? params.block.b_offset : 0,
          .bytes = boxes * loaded_rows * kBlockKBytes,
          .box_bytes = loaded_rows * kBlockKBytes,
          .maps = maps};
}

// Takes the later half of a job's boxes away from it.
LoadJob take_half(LoadJob& job) {
  LoadJob half = job;
  half.boxes /= 2;
  half.bytes = half.boxes * job.box_bytes;
  job.boxes -= half.boxes;
  job.bytes -= half.bytes;
  half.first_row = job.bytes / kBlockKBytes;
  half.stage_offset += job.bytes;
  return half;
}

constexpr int kPhasesPerJob = 4;

LoadJob describe_shifted(const Operand& operand, Math math, int first_phase,
                         const Cluster& cluster) {
  return {.boxes = kPhasesPerJob,
          .multicast_rows = cluster.cols > 1 ? 1 : 0,
          .multicast_by_rank = multicast_by_rank(cluster, false),
          .x_step = operand.k_major() ? 1 : 0,
          .outer_step = operand.size.outer > 1 ? 1 : 0,
          .inner_step = operand.size.inner > 1 ? 1 : 0,
          .first_row = first_phase,
          .bytes = kPhasesPerJob * phase_bytes(operand.k_major(), math)};
}

ScaleJob describe_scales(const Operand& operand, int tile_rows, int row_step, int stage_offset) {
  const auto data_of = [](const Operand& x) {
    return static_cast<const float*>(x.scales.view.data);
  };
  // A paired operand has a block of each segment in a tile.
  const unsigned rows_per_block = operand.is_paired ? 2 * kScaleBlock : kScaleBlock;
  return {
      data_of(operand),
      operand.scales.view.stride,
      operand.scales.by_blocks ? std::countr_zero(rows_per_block) : 0,
      tile_rows,
      row_step,
      stage_offset,
      operand.is_paired ? static_cast<int>(data_of(operand.segments[1]) - data_of(operand)) : 0};
}

// The scales follow both operands in a stage.
Fp8Params describe_fp8(const Problem& problem, const Plan& plan) {
  const Scales& of_b = problem.b.scales;
  const int rows = plan.tile_rows();
  const int offset = (rows + plan.tile_cols()) * kBlockKBytes;
  const int step = of_b.differ_by_row() ? 1 : kSharedScaleCols;
  const auto of_cols = [&](int row_step) {
    return describe_scales(problem.b, plan.tile_cols(), row_step,
                           offset + rows * int{sizeof(float)});
  };
  const ColumnScales own =
      of_b.view.stride.col == 0 ? ColumnScales::OnceForAllK : ColumnScales::ForEachKBlock;
  const ColumnScales columns = of_b.differ_by_row() ? own : ColumnScales::None;
  return {{describe_scales(problem.a, rows, 1, offset), of_cols(step), of_cols(kSharedScaleCols)},
          {problem.a.view.dtype, problem.b.view.dtype},
          columns,
          of_b.shares && columns == ColumnScales::ForEachKBlock && problem.size.col % 8 == 0};
}

void deal_out_loads(const Problem& problem, const Plan& plan, DenseParams& params,
                    const Context& context) {
  const Math math = math_of(problem);
  const auto job_for = [&](bool is_b) {
    return describe_operand(is_b ? problem.b : problem.a, is_b,
                            is_b ? plan.tile_cols() : plan.tile_rows(), math, params, context);
  };
  BlockParams& block = params.block;
  LoadJob& first = params.producer.jobs[first_loader(math)];
  if (plan.shifts) {
    first = job_for(true);
    const int jobs = phases_of(math) / kPhasesPerJob;
    for (int i = 0; i < jobs; ++i) {
      params.producer.jobs[2 + i] =
          describe_shifted(problem.a, math, i * kPhasesPerJob, block.cluster);
    }
    block.shifts = shifts_of(problem.a, math);
    block.loaders = block.loading_threads = 1 + jobs;
    return;
  }
  first = job_for(problem.a.index != nullptr);
  if (problem.a.index != nullptr || problem.b.index != nullptr) {
    block.loaders = 1 + kGatherWarps;
    block.loading_threads = 1 + kGatherWarps * kWarpSize;
    return;
  }
  LoadJob& second = params.producer.jobs[2];
  second = job_for(true);
  if (traits_of(math).has_scales()) {
    block.fp8 = describe_fp8(problem, plan);
    block.loaders = 3;
    block.loading_threads = 2 + kWarpSize;
    return;
  }
  const auto must_halve = [](const Operand& x, const LoadJob& job) {
    return x.across > 1 && job.boxes > 2;
  };
  const bool halves_a = must_halve(problem.a, first) ||
                        (first.boxes > second.boxes && !must_halve(problem.b, second));
  LoadJob& longer = halves_a ? first : second;
  block.loaders = block.loading_threads = longer.boxes > 1 && !traits_of(math).converts ? 3 : 2;
  if (block.loaders == 3) params.producer.jobs[3] = take_half(longer);
}

Coord stored_size(const Problem& problem) {
  Coord size = problem.size;
  const Output& output = problem.output;
  if (output.pads_rows) size.col = round_up(size.col, kVectorBytes / size_of(output.out.dtype));
  return size;
}

bool stores_transposed(const Problem& problem, const Plan& plan) {
  const Output& output = problem.output;
  return size_of(problem.a.view.dtype) == 2 && output.out && size_of(output.out.dtype) == 2 &&
         output.out.transposed().has_whole_vectors(problem.size.row) && !output.c &&
         !output.pre_activation && output.activation == Activation::None && !plan.sums_in_cluster;
}

Schedule with_counter(Schedule schedule, const Context& context) {
  if (!schedule.needs_counter()) return schedule;
  schedule.counter = counter_for(context);
  // Without one, each worker's own claim reaches to the end.
  if (schedule.counter == nullptr) schedule.set_claim_length(schedule.items);
  return schedule;
}

// In the order of Math.
constexpr std::array kLinearLaunches{launch_linear<Math::Fp16>, launch_linear<Math::Bf16>,
                                     launch_linear<Math::Tf32>, launch_linear<Math::Fp32>,
                                     launch_linear<Math::Fp8>};

}  // namespace

DenseParams make_params(const Problem& problem, const Plan& plan, const Context& context) {
  const auto& [size, a, b, output, allow_tf32] = problem;
  const Math math = math_of(problem);
  DenseParams params{};
  params.result.output = output;
  const int a_bytes = plan.shifts ? round_up(phases_of(math) * phase_bytes(a.k_major(), math), 1024)
                                  : operand_stage_bytes(plan.tile_rows(), a.k_major(), math);
  const int b_bytes = operand_stage_bytes(plan.tile_cols(), b.k_major(), math);
  BlockParams& block = params.block;
  block.cluster = {plan.cluster_rows, plan.cluster_cols};
  block.cluster_slices = 1;
  block.stage_bytes = stage_bytes(a_bytes, b_bytes, math);
  block.stages = Divisor(plan.stages(block.stage_bytes));
  block.tile_cols = plan.tile_cols();
  // Over less than a lap of the stages, the first could pass two turns before one is taken.
  block.lags_after =
      plan.consumer.is_medium() ? block.stages.value() : std::numeric_limits<int>::max();
  block.b_offset = a_bytes;
  block.a_k_major = a.k_major();
  block.b_k_major = b.k_major();
  block.pingpong = plan.pingpong;

  deal_out_loads(problem, plan, params, context);

  ResultParams& result = params.result;
  result.c_by_vector = output.c.has_whole_vectors(size.col);
  const Coord stored = stored_size(problem);
  result.out_by_vector = output.out && output.out.has_whole_vectors(stored.col);
  if (result.out_by_vector) {
    result.maps[0] = make_tensor_map(output.out, stored, {kStripRows}, context);
    if (output.pre_activation) {
      result.maps[1] = make_tensor_map(output.pre_activation, stored, {kStripRows}, context);
    }
  }
  return params;
}

void for_each_launch(const Problem& problem, const Plan& plan, Context& context,
                     const std::function<void(const DenseParams&)>& launch) {
  DenseParams params = make_params(problem, plan, context);
  const int k_blocks = static_cast<int>(ceil_div(problem.k(), block_k(math_of(problem))));
  const auto schedules = make_schedules(plan, problem.size, k_blocks, context.sm_count());
  // The first round is the largest.
  const Schedule& first = schedules.front();
  params.block.cluster_slices = first.cluster_slices;
  if (first.has_partials()) {
    params.result.partials_by_columns = problem.is_by_columns();
    params.result.partials =
        context.allocate_array<float>(first.partial(first.slots(), 0) * first.partial_floats());
  }
  if (stores_transposed(problem, plan) && !params.result.out_by_vector) {
    params.result.stores_transposed = true;
    params.result.maps[0] = make_tensor_map(problem.output.out.transposed(),
                                            problem.size.transposed(), {kStripRows}, context);
  }
  for (const Schedule& schedule : schedules) {
    params.scheduler = with_counter(schedule, context);
    params.scheduler.limit = problem.limit();
    launch(params);
  }
}

Math math_of(const Problem& problem) {
  const DType dtype = problem.a.view.dtype;
  if (is_fp8(dtype)) return Math::Fp8;
  if (dtype != DType::Float) return dtype == DType::Half ? Math::Fp16 : Math::Bf16;
  return problem.allow_tf32 ? Math::Tf32 : Math::Fp32;
}

// The pre-activation and the addresses are left out, so that training and inference give the same
// bits, wherever the tensors lie.
Shape shape_of(Problem problem, int split_k, const Context& context) {
  problem.a.view.data = problem.b.view.data = problem.output.out.data = nullptr;
  const auto& [size, a, b, output, allow_tf32] = problem;
  const auto traits = [](const Operand& operand) {
    const bool on_lines = operand.is_aligned() ? operand.storage().has_rows_on_lines()
                                               : packed_row_bytes(operand) % kLineBytes == 0;
    return OperandTraits{.k_major = operand.k_major(),
                         .rows_on_lines = on_lines,
                         .is_gathered = operand.index != nullptr,
                         .is_joined = operand.across > 1,
                         .is_paired = operand.is_paired};
  };
  return {size.outer * size.inner,
          size.row,
          size.col,
          problem.k(),
          traits(a),
          traits(b),
          output.out.has_whole_vectors(stored_size(problem).col),
          size_of(output.out.dtype),
          output.c ? size_of(output.c.dtype) : 0,
          split_k,
          context.sm_count(),
          math_of(problem),
          is_smooth(output.activation),
          context.leaves_sms(),
          every_tile,
          context.gigabytes_per_second()};
}

Shape plain_shape_of(const Problem& problem, int split_k, const Context& context,
                     Addresses addresses) {
  Shape shape = shape_of(problem, split_k, context);
  const auto describe = [&](Operand operand, OperandTraits& traits) {
    if (addresses == Addresses::Ignored) operand.view.data = nullptr;
    traits.is_unaligned = !operand.is_aligned();
    traits.may_shift = traits.is_unaligned && can_shift(operand, shape.math);
  };
  describe(problem.a, shape.a);
  describe(problem.b, shape.b);
  return shape;
}

bool packs(const Problem& problem, const Plan& plan) {
  if (!plan.shifts) return !problem.a.is_aligned() || !problem.b.is_aligned();
  return !(plan.swapped ? problem.a : problem.b).is_aligned();
}

void run(const Problem& given, const Plan& plan, Context& context) {
  Problem problem = plan.swapped ? given.swapped() : given;
  pack_operands(problem, !problem.a.is_aligned() && !plan.shifts, !problem.b.is_aligned(), context);
  for_each_launch(problem, plan, context, [&](const DenseParams& params) {
    const Math math = math_of(problem);
    if (plan.shifts) {
      launch_shifted(math, plan.consumer,
                     describe_phases(problem.a, math, params.producer, context), params, context);
    } else {
      kLinearLaunches.at(static_cast<size_t>(math))(plan.consumer, params, context);
    }
    if (params.scheduler.has_partials()) finish_split_tiles(params, context);
  });
}

}  // namespace torch_ext::gemm::hopper
