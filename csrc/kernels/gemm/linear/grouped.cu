// The grouped product with the linear epilogue.
#include "kernels/core/linear_epilogue.cuh"
#include "kernels/gemm/hopper/grouped.cuh"
#include "kernels/gemm/hopper/run.h"

namespace torch_ext::gemm {

namespace hopper {
extern template GroupedLaunch launch_grouped<LinearEpilogue<float>, Math::Fp8, group_tile>;
}  // namespace hopper

namespace {

template <Math kMath>
constexpr auto grouped_launch =
    hopper::launch_grouped<LinearEpilogue<float>, kMath, group_tile, hopper::GroupedParams>;

}  // namespace

void run_grouped(Problem problem, const Groups& groups, const Forced& forced, Context& context,
                 std::span<const Term> terms) {
  using namespace hopper;
  // The kernel stores rows fastest, and takes the bias along them.
  if (groups.cut_sum && problem.output.out.stride.row == 1 && problem.size.col > 1 &&
      !problem.output.bias && !problem.b.scales.by_blocks) {
    problem = problem.swapped();
  }
  orient_for_groups(problem, groups);
  const Plan plan = choose_plan(grouped_shape(problem, groups, context), forced);
  const Math math = math_of(problem);
  const auto launch = math == Math::Fp16   ? grouped_launch<Math::Fp16>
                      : math == Math::Bf16 ? grouped_launch<Math::Bf16>
                      : math == Math::Tf32 ? grouped_launch<Math::Tf32>
                      : math == Math::Fp8  ? grouped_launch<Math::Fp8>
                                           : grouped_launch<Math::Fp32>;
  launch(plan.consumer, prepare_grouped(with_terms(problem, terms), groups, plan, context),
         context);
}

}  // namespace torch_ext::gemm
