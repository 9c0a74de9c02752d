// Private operators that show the planner and the scheduler to Python. They need no GPU.
#include "ops/gemm/planning.h"

#include <c10/util/Synchronized.h>
#include <torch/library.h>

#include <atomic>

#include "kernels/gemm/cost.h"
#include "kernels/gemm/scheduler.h"

namespace torch_ext::ops {
namespace {

using Row = std::vector<int64_t>;

c10::Synchronized<GemmOverride> current_override;
// Spares ordinary calls the lock.
std::atomic<bool> is_overridden = false;

gemm::Plan to_plan(c10::IntArrayRef fields) {
  TORCH_CHECK(fields.size() == 9, "expected a plan of 9 fields, got ", fields);
  const auto field = [&](size_t i) { return static_cast<int>(fields[i]); };
  const gemm::Plan plan{{field(0), field(1)}, field(2) != 0, field(3),      field(4),
                        field(5) != 0,        field(6),      field(7) != 0, field(8) != 0};
  TORCH_CHECK(std::ranges::count(gemm::kConsumerShapes, plan.consumer) == 1 &&
                  std::ranges::count(gemm::kClusterShapes,
                                     std::array{plan.cluster_rows, plan.cluster_cols}) == 1 &&
                  plan.can_multicast() && plan.split_k >= 1 &&
                  !(plan.stream_k && plan.split_k > 1) && plan.suits(gemm::Math::Half),
              "no kernel runs the plan ", fields);
  return plan;
}

void set_override(bool cublas, c10::OptionalArrayRef<int64_t> plan) {
  const GemmOverride value{cublas, plan ? std::optional(to_plan(*plan)) : std::nullopt};
  current_override.withLock([&](GemmOverride& current) {
    current = value;
    is_overridden = cublas || plan;
  });
}

gemm::Math to_math(std::string_view name) {
  if (name == "half") return gemm::Math::Half;
  TORCH_CHECK(name == "tf32" || name == "fp32", "expected half, tf32 or fp32, got ", name);
  return name == "tf32" ? gemm::Math::Tf32 : gemm::Math::Fp32;
}

std::vector<Row> consumer_shapes(std::string_view math) {
  std::vector<Row> shapes;
  for (const auto& shape : gemm::kConsumerShapes) {
    if (shape.suits(to_math(math))) shapes.push_back({shape.rows, shape.cols});
  }
  return shapes;
}

// The candidates for a dense, aligned product, the chosen one first. `size` is (batch, M, N, K).
std::vector<Row> ranked_plans(c10::IntArrayRef size, bool a_k_major, bool b_k_major,
                              int64_t split_k, int64_t sm_count, std::string_view math) {
  TORCH_CHECK(size.size() == 4 && std::ranges::min(size) > 0, "expected 4 positive sizes, got ",
              size);
  const auto traits = [&](bool k_major, int64_t rows) {
    return gemm::OperandTraits{k_major,
                               (k_major ? size[3] : rows) % gemm::block_k(to_math(math)) == 0};
  };
  const gemm::Shape shape{.batch = size[0],
                          .m = size[1],
                          .n = size[2],
                          .k = size[3],
                          .a = traits(a_k_major, size[1]),
                          .b = traits(b_k_major, size[2]),
                          .out_bytes = math == "half" ? 2 : 4,
                          .split_k = static_cast<int>(split_k),
                          .sm_count = static_cast<int>(sm_count),
                          .math = to_math(math)};
  auto plans = gemm::candidate_plans(shape);
  std::ranges::stable_sort(
      plans, {}, [&](const gemm::Plan& plan) { return gemm::estimate_time(shape, plan); });
  std::vector<Row> rows(plans.size());
  std::ranges::transform(plans, rows.begin(), to_fields);
  return rows;
}

// Runs the kernel's own scheduler on the host. `size` is (outer, inner, rows, cols, K). Each row is
// one block's work: (launch, outer, inner, row, col, k_begin, k_first, k_end, slot, first_slot,
// end_slot).
std::vector<Row> list_work(c10::IntArrayRef fields, c10::IntArrayRef size, int64_t sm_count) {
  TORCH_CHECK(size.size() == 5 && std::ranges::min(size) > 0, "expected 5 positive sizes, got ",
              size);
  const auto schedules =
      gemm::make_schedules(to_plan(fields), {size[0], size[1], size[2], size[3]},
                           static_cast<int>(ceil_div(size[4], gemm::block_k(gemm::Math::Half))),
                           static_cast<int>(sm_count));
  std::vector<Row> rows;
  for (int launch = 0; launch < std::ssize(schedules); ++launch) {
    const gemm::Schedule& schedule = schedules[launch];
    const int cluster_size = schedule.order.cluster_size();
    for (int block = 0; block < schedule.workers * cluster_size; ++block) {
      gemm::WorkQueue queue(schedule, block / cluster_size);
      for (gemm::Work work{}; queue.next(work);) {
        const auto [outer, inner, row, col] =
            schedule.order.origin(work.tile, block % cluster_size);
        const int split_tile = std::max(work.tile - schedule.first_split_tile, 0);
        rows.push_back({launch, outer, inner, row, col, work.k_begin, work.k_first, work.k_end,
                        work.slot, schedule.first_slot(split_tile), schedule.end_slot(split_tile)});
      }
    }
  }
  return rows;
}

}  // namespace

std::vector<int64_t> to_fields(const gemm::Plan& plan) {
  return {plan.consumer.rows, plan.consumer.cols, plan.pingpong,
          plan.cluster_rows,  plan.cluster_cols,  plan.swapped,
          plan.split_k,       plan.stream_k,      plan.compact};
}

GemmOverride gemm_override() {
  if (!is_overridden) return {};
  return current_override.withLock([](const GemmOverride& current) { return current; });
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  library.def("_override_gemm(bool cublas, int[]? plan) -> ()", TORCH_FN(set_override));
  library.def("_gemm_consumer_shapes(str math) -> int[][]", TORCH_FN(consumer_shapes));
  library.def(
      "_rank_gemm_plans(int[] size, bool a_k_major, bool b_k_major, int split_k, int sm_count, str "
      "math) -> "
      "int[][]",
      TORCH_FN(ranked_plans));
  library.def("_list_gemm_work(int[] plan, int[] size, int sm_count) -> int[][]",
              TORCH_FN(list_work));
}

}  // namespace torch_ext::ops
