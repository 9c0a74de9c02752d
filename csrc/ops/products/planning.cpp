// Private operators that show the planner and the scheduler to Python. They need no GPU.
#include "ops/products/planning.h"

#include <c10/util/Synchronized.h>

#include "kernels/gemm/cost.h"
#include "kernels/gemm/scheduler.h"

namespace torch_ext::ops {
namespace {

using Row = std::vector<int64_t>;
constexpr int64_t kShapeFields = 15;
constexpr size_t kPlanFields = 11;

// By a row's field. The model of the Hopper kernel is never asked about fp64.
constexpr std::array kMaths{gemm::Math::Bf16, gemm::Math::Tf32, gemm::Math::Fp32, gemm::Math::Fp32,
                            gemm::Math::Fp8};

gemm::Plan to_plan(c10::IntArrayRef fields) {
  TORCH_CHECK(fields.size() == kPlanFields, "expected a plan of ", kPlanFields, " fields, got ",
              fields);
  const auto field = [&](size_t i) { return static_cast<int>(fields[i]); };
  const gemm::Plan plan{{field(0), field(1)}, field(2) != 0, field(3),      field(4),
                        field(5) != 0,        field(6),      field(7) != 0, field(8) != 0,
                        field(9) != 0,        field(10) != 0};
  TORCH_CHECK(std::ranges::count(gemm::kConsumerShapes, plan.consumer) == 1 &&
                  std::ranges::count(gemm::kClusterShapes,
                                     std::array{plan.cluster_rows, plan.cluster_cols}) == 1 &&
                  plan.can_multicast() && plan.split_k >= 1 &&
                  !(plan.stream_k && plan.split_k > 1) &&
                  (plan.suits(gemm::Math::Bf16) || plan.suits(gemm::Math::Fp32)),
              "no kernel runs the plan ", fields);
  return plan;
}

// Each entry has a shape, the plan that it got, and its candidates.
using PlanLog = std::vector<std::vector<Row>>;
c10::Synchronized<PlanLog> plan_log;

void log_plan(const gemm::Shape& x, const gemm::Plan& plan) {
  const auto math = std::ranges::find(kMaths, x.math == gemm::Math::Fp16 ? kMaths[0] : x.math);
  const Row shape{x.batch, x.m, x.n,
                  // The mean length of FP8's groups would pass for an unaligned row.
                  x.math == gemm::Math::Fp8 ? round_up(x.k, kVectorBytes) : x.k, x.a.k_major,
                  x.b.k_major, math - kMaths.begin(), x.sm_count, x.out_bytes, x.c_bytes,
                  x.smooth_activation, x.gigabytes_per_second,
                  x.a.is_gathered   ? 1
                  : x.b.is_gathered ? 2
                                    : 0,
                  x.long_epilogue, x.has_uneven_rows};
  std::vector<Row> entry = ranked(x, gemm::candidate_plans(x));
  entry.insert(entry.begin(), {shape, to_fields(plan)});
  // Segments of a plain product run in the plain kernel.
  if (x.keeps_operands && x.has_tile != gemm::every_tile)
    plan_log.withLock([&](PlanLog& log) { log.push_back(entry); });
}

PlanLog take_plan_log() {
  return plan_log.withLock([](PlanLog& log) { return std::exchange(log, {}); });
}

void set_override(bool cublas, c10::OptionalArrayRef<int64_t> plan, bool hopper,
                  c10::OptionalArrayRef<int64_t> light_plan, bool logs) {
  force_route({cublas, plan ? std::optional(to_plan(*plan)) : std::nullopt, hopper,
               logs ? log_plan : nullptr},
              light_plan ? std::optional(to_light_plan(*light_plan)) : std::nullopt);
}

gemm::Math to_math(std::string_view name) {
  if (name == "half") return gemm::Math::Bf16;
  if (name == "fp8") return gemm::Math::Fp8;
  TORCH_CHECK(name == "tf32" || name == "fp32", "expected half, tf32, fp32 or fp8, got ", name);
  return name == "tf32" ? gemm::Math::Tf32 : gemm::Math::Fp32;
}

std::vector<Row> shapes_of(gemm::Math math, gemm::TileFilter has_tile) {
  std::vector<Row> shapes;
  for (const auto& shape : gemm::kConsumerShapes) {
    if (shape.suits(math) && has_tile(math, shape)) shapes.push_back({shape.rows, shape.cols});
  }
  return shapes;
}

std::vector<Row> consumer_shapes(std::string_view math) {
  return shapes_of(to_math(math), gemm::every_tile);
}

std::vector<Row> block_consumer_shapes() { return shapes_of(gemm::Math::Bf16, gemm::block_tile); }

Row shifted_widths(std::string_view math) {
  const auto widths = gemm::shifted_cols(to_math(math));
  return {widths.begin(), widths.end()};
}

// A product of (batch, M, N, K) with contiguous operands, of so many bytes a value.
gemm::Shape dense_shape(c10::IntArrayRef size, bool a_k_major, bool b_k_major, gemm::Math math,
                        int bytes, int64_t sm_count, int64_t out_bytes) {
  TORCH_CHECK(size.size() == 4 && std::ranges::min(size) > 0, "expected 4 positive sizes, got ",
              size);
  const auto traits = [&](bool k_major, int64_t side) {
    // A vector is stored as one row.
    if (side == 1 || size[3] == 1) k_major = side == 1;
    const int64_t rows = k_major ? side : size[3];
    const int64_t cols = k_major ? size[3] : side;
    const bool has_odd_rows = cols * bytes % kVectorBytes != 0;
    const int64_t pitch = has_odd_rows ? packed_row_elements(cols, bytes) : cols;
    const int phases = gemm::phases_of(math);
    const bool is_unaligned = has_odd_rows && size[0] * rows > 1;
    return gemm::OperandTraits{.k_major = k_major,
                               .rows_on_lines = pitch * bytes % kLineBytes == 0,
                               .is_unaligned = is_unaligned,
                               .may_shift = is_unaligned && gemm::has_shifted_kernels(math) &&
                                            rows >= phases &&
                                            (size[0] == 1 || rows * cols % phases == 0)};
  };
  return {.batch = size[0],
          .m = size[1],
          .n = size[2],
          .k = size[3],
          .a = traits(a_k_major, size[1]),
          .b = traits(b_k_major, size[2]),
          .out_by_vector = size[2] * out_bytes % kVectorBytes == 0,
          .out_bytes = static_cast<int>(out_bytes),
          .sm_count = static_cast<int>(sm_count),
          .math = math};
}

at::Tensor estimate_times(const at::Tensor& rows, c10::ArrayRef<double> constants, bool details) {
  const auto cost = to_constants<gemm::CostConstants>(constants);
  return describe_each(rows, details ? 2 + gemm::kFeatureCount : 1,
                       [&](c10::IntArrayRef shape, c10::IntArrayRef plan, double* to) {
                         describe_plan(shape_of_row(shape), to_plan(plan), cost, details, to);
                       });
}

// `among` has the fields of some plans, one after the other, to take the candidates' place.
std::vector<Row> rank_plans(c10::IntArrayRef row, int64_t split_k, c10::IntArrayRef among) {
  gemm::Shape shape = shape_of_row(row);
  shape.split_k = static_cast<int>(split_k);
  std::vector<gemm::Plan> plans;
  for (size_t i = 0; i < among.size(); i += kPlanFields) {
    plans.push_back(to_plan(among.slice(i, kPlanFields)));
  }
  return ranked(shape, among.empty() ? gemm::candidate_plans(shape) : plans);
}

// Runs the kernel's own scheduler on the host. `size` is (outer, inner, rows, cols, K). Each row is
// one block's work: (launch, outer, inner, row, col, k_begin, k_first, k_end, slot, first_slot,
// end_slot).
std::vector<Row> list_work(c10::IntArrayRef fields, c10::IntArrayRef size, int64_t sm_count) {
  TORCH_CHECK(size.size() == 5 && std::ranges::min(size) > 0, "expected 5 positive sizes, got ",
              size);
  const auto schedules =
      gemm::make_schedules(to_plan(fields), {size[0], size[1], size[2], size[3]},
                           static_cast<int>(ceil_div(size[4], gemm::block_k(gemm::Math::Bf16))),
                           static_cast<int>(sm_count));
  std::vector<Row> rows;
  for (int launch = 0; launch < std::ssize(schedules); ++launch) {
    const gemm::Schedule& schedule = schedules[launch];
    const int cluster_size = schedule.order.cluster.size();
    for (int block = 0; block < schedule.claims * cluster_size; ++block) {
      for (auto claim = gemm::Claim::numbered(schedule, block / cluster_size); !claim.is_done();) {
        const gemm::WorkTile work = claim.next(schedule, block % cluster_size);
        const auto [outer, inner, row, col] = work.origin;
        const int slot = work.partial == gemm::WorkTile::kWhole ? -1 : work.partial / cluster_size;
        // What the second launch adds up for the tile that owns the slot.
        int split_tile = 0;
        while (schedule.end_slot(split_tile) <= slot) ++split_tile;
        rows.push_back({launch, outer, inner, row, col, work.k_begin, work.k_first, work.k_end(),
                        slot, schedule.first_slot(split_tile), schedule.end_slot(split_tile)});
      }
    }
  }
  return rows;
}

}  // namespace

std::vector<int64_t> to_fields(const gemm::Plan& plan) {
  return {plan.consumer.rows, plan.consumer.cols, plan.pingpong,       plan.cluster_rows,
          plan.cluster_cols,  plan.swapped,       plan.split_k,        plan.stream_k,
          plan.compact,       plan.shifts,        plan.sums_in_cluster};
}

int bytes_of_row(c10::IntArrayRef row) { return std::array{2, 4, 4, 8, 1}.at(row[6]); }

gemm::Shape shape_of_row(c10::IntArrayRef row) {
  TORCH_CHECK(row.size() == kShapeFields, "expected a shape of ", kShapeFields, " fields, got ",
              row);
  gemm::Shape shape = dense_shape(row.slice(0, 4), row[4] != 0, row[5] != 0, kMaths.at(row[6]),
                                  bytes_of_row(row), row[7], row[8]);
  shape.c_bytes = static_cast<int>(row[9]);
  shape.smooth_activation = row[10] != 0;
  shape.gigabytes_per_second = static_cast<int>(row[11]);
  shape.a.is_gathered = row[12] == 1;
  shape.b.is_gathered = row[12] == 2;
  shape.long_epilogue = row[13] != 0;
  shape.out_by_vector |= shape.long_epilogue;
  shape.has_uneven_rows = row[14] != 0;
  return shape;
}

at::Tensor describe_each(
    const at::Tensor& rows, size_t count,
    c10::function_ref<void(c10::IntArrayRef shape, c10::IntArrayRef plan, double* to)> describe) {
  TORCH_CHECK(
      rows.is_cpu() && rows.dim() == 2 && rows.is_contiguous() && rows.size(1) > kShapeFields,
      "expected contiguous rows of a shape and a plan, got shape ", rows.sizes());
  at::Tensor times = rows.new_zeros({rows.size(0), static_cast<int64_t>(count)}, at::kDouble);
  const auto* first = rows.const_data_ptr<int64_t>();
  auto* time = times.mutable_data_ptr<double>();
  for (int64_t i = 0; i < rows.size(0); ++i) {
    const c10::IntArrayRef row(first + i * rows.size(1), rows.size(1));
    describe(row.slice(0, kShapeFields), row.slice(kShapeFields), time + i * count);
  }
  return times;
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  library.def(
      "_override_gemm(bool cublas, int[]? plan, bool hopper=False, int[]? light_plan=None, "
      "bool logs=False) -> ()",
      TORCH_FN(set_override));
  library.def("_gemm_consumer_shapes(str math) -> int[][]", TORCH_FN(consumer_shapes));
  library.def("_shifted_widths(str math) -> int[]", TORCH_FN(shifted_widths));
  library.def("_block_consumer_shapes() -> int[][]", TORCH_FN(block_consumer_shapes));
  library.def("_rank_gemm_plans(int[] shape, int split_k, int[] among) -> int[][]",
              TORCH_FN(rank_plans));
  library.def("_take_plan_log() -> int[][][]", TORCH_FN(take_plan_log));
  library.def("_estimate_gemm_times(Tensor rows, float[] constants, bool details) -> Tensor",
              TORCH_FN(estimate_times));
  library.def("_list_gemm_work(int[] plan, int[] size, int sm_count) -> int[][]",
              TORCH_FN(list_work));
}

}  // namespace torch_ext::ops
