// Turns a problem and a light plan into launches.
#include "kernels/gemm/light/run.h"

#include "kernels/gemm/hopper/run.h"

namespace torch_ext::gemm::light {
namespace {

bool has_contiguous_rows(const Operand& operand) {
  return operand.storage().stride.col == 1 || operand.storage_size().col == 1;
}

// The direct kernel multiplies fp32 in fp64, in which these two are slow.
bool has_fast_fp64(std::string_view name) {
  return !is_model(name, "H20") && !is_model(name, "H800");
}

}  // namespace

Shape shape_of(const Problem& problem, Path otherwise, const Context& context) {
  const int bytes = size_of(problem.a.view.dtype);
  return {hopper::plain_shape_of(problem, 0, context), bytes, otherwise, problem.size.outer,
          context.target() == Target::Wgmma &&
              (bytes == 2 || has_fast_fp64(context.device_name())) &&
              has_contiguous_rows(problem.a) && has_contiguous_rows(problem.b)};
}

void run(const Problem& given, const Plan& wanted, Context& context) {
  Problem problem = wanted.swaps(given.size.row, given.size.col) ? given.swapped() : given;
  const int bytes = size_of(problem.a.view.dtype);
  Plan plan = wanted;
  plan.slices = static_cast<int>(ceil_div(problem.k(), plan.slice_length(problem.k(), bytes)));
  const bool is_direct = plan.path == Path::Direct;
  const auto launch = is_direct ? launch_direct : launch_stream;
  if (plan.slices <= (is_direct ? kMaxClusterSize : 1)) return launch(problem, plan, context);

  // The partials lie as the result does.
  const bool by_columns = problem.is_by_columns();
  const Problem whole = by_columns ? problem.swapped() : problem;
  const Coord& size = whole.size;
  const MatrixView partials =
      allocate_matrix({plan.slices * size.outer, size.inner, size.row, size.col},
                      bytes == 8 ? DType::Double : DType::Float, kVectorBytes, context);
  problem.output = {.out = by_columns ? partials.transposed() : partials};
  launch(problem, plan, context);
  reduce::splitk_reduce(size, {partials, plan.slices, size.outer * partials.stride.outer},
                        whole.output, context);
}

}  // namespace torch_ext::gemm::light
