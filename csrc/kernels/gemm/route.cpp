#include "kernels/gemm/route.h"

#include <utility>

#include "kernels/gemm/cublas.h"
#include "kernels/gemm/hopper/run.h"
#include "kernels/gemm/hopper/shifted.h"
#include "kernels/gemm/light/run.h"
#include "kernels/gemm/segments.h"
#include "kernels/reduce/splitk.h"

namespace torch_ext::gemm {
namespace {

bool suits(const Plan& plan, const Problem& problem) {
  const bool may_shift =
      hopper::can_shift(plan.swapped ? problem.b : problem.a, hopper::math_of(problem));
  return plan.suits(hopper::math_of(problem)) && !(plan.swapped && problem.b.scales.by_blocks) &&
         (!plan.shifts || may_shift);
}

// Their order of addition follows from all sizes, so they serve no call with split_k. Their blocks
// spread over every SM, which a carve-out forbids.
std::optional<light::Plan> light_plan_for(const Problem& problem, const Options& options,
                                          Path otherwise, const Context& context) {
  const Forced& forced = options.forced;
  const auto& forced_plan = options.light_plan;
  if (options.split_k || forced.cublas || forced.hopper || forced.plan ||
      is_fp8(problem.a.view.dtype) || context.leaves_sms() || problem.limit()) {
    return std::nullopt;
  }
  const light::Shape shape = light::shape_of(problem, otherwise, context);
  if (!forced_plan) return light::choose_plan(shape);
  if (!forced_plan->has_kernel(shape.bytes) ||
      (forced_plan->path == Path::Direct && !shape.may_be_direct)) {
    throw std::runtime_error("gemm: the forced plan has no kernel for these operands");
  }
  return forced_plan;
}

// No address may decide the order of addition. Where a given split_k has that order too, the plan
// is chosen again among those that keep it, to spare an operand between two boundaries its copy.
Route hopper_route(const Problem& problem, const Options& options, const Context& context) {
  using hopper::Addresses;
  const Math math = hopper::math_of(problem);
  // The scales of FP8 depend on a value's place.
  const bool may_cut = math != Math::Fp8;
  const auto route_for = [&](std::optional<int> split_k, Addresses addresses) -> Route {
    Shape shape = hopper::plain_shape_of(problem, split_k.value_or(0), context, addresses);
    shape.given_allowance = options.given_allowance;
    const Plan plan = choose_plan(shape);
    return {.path = Path::Hopper,
            .packs = hopper::packs(problem, plan),
            .plan = plan,
            .cut = may_cut ? cut_for(problem, shape, plan) : std::nullopt,
            .allowance = static_cast<int64_t>(shape.allowance()),
            .split_k = split_k};
  };
  const Route route = route_for(options.split_k, Addresses::Ignored);
  const Plan& plan = route.plan;
  // Odd strides are in the first plan's shape already.
  const auto strays = [](Operand x) {
    return !is_aligned(std::exchange(x.view.data, nullptr), kVectorBytes) && x.is_aligned();
  };
  const bool keeps_order = !route.cut && !plan.stream_k && !plan.sums_in_cluster &&
                           (!plan.swapped || may_swap(math, true));
  return may_cut && keeps_order && (strays(problem.a) || strays(problem.b))
             ? route_for(plan.split_k, Addresses::Heeded)
             : route;
}

void follow(const Route& route, const Problem& problem, const Options& options, Context& context) {
  if (route.path == Path::EpilogueOnly) {
    const DType dtype = problem.a.view.dtype;
    const MatrixView nothing{.dtype = is_fp8(dtype) ? DType::Float : dtype};
    reduce::splitk_reduce(problem.size, {nothing, 0, 0}, problem.output, context);
  } else if (route.path == Path::Hopper) {
    hopper::run(problem, route.plan, context);
  } else if (route.path != Path::Cublas) {
    light::run(problem, route.light_plan, context);
  } else if (options.split_k) {
    run_cublas_batch_invariant(problem, context);
  } else {
    run_cublas(problem, context);
  }
}

void follow_keeping_product(const Route& route, Problem problem, const Options& options,
                            Context& context) {
  const MatrixView product = std::exchange(problem.output.pre_activation, {});
  if (route.path == Path::Cublas) return run_cublas(problem, context, product);
  const Output wanted = std::exchange(problem.output, {.out = product});
  follow(route, problem, options, context);
  reduce::splitk_reduce(problem.size, {product, 1, 0}, wanted, context);
}

void run_parts(Problem problem, const Cut& cut, const Options& options, Context& context) {
  if (cut.axis == Axis::Sum && !options.adds_in_place) {
    const MatrixView sums = allocate_matrix(problem.size, DType::Float, kVectorBytes, context);
    Output wanted = std::exchange(problem.output, {.out = sums});
    // The allocator's block may be 1 MiB larger.
    const int64_t held = problem.size.volume() * int64_t{sizeof(float)} + (1 << 20);
    run_parts(problem, cut,
              {.forced = options.forced,
               .given_allowance = options.given_allowance.value_or(0) - held,
               .adds_in_place = true},
              context);
    const auto apply = [&](const Output& output) {
      reduce::splitk_reduce(problem.size, {sums, 1, 0}, output, context);
    };
    if (options.keeps_product) apply({.out = std::exchange(wanted.pre_activation, {})});
    return apply(wanted);
  }
  auto parts = parts_of(problem, cut);
  if (cut.axis == Axis::Sum) parts[1].output = {.out = problem.output.out, .c = problem.output.out};
  for (const Problem& part : parts) context.with_own_scratch([&] { run(part, options, context); });
}

}  // namespace

Path path_for(DType operands, bool allow_tf32, const Forced& forced, const Context& context) {
  // The H20's tensor cores are so slow that six bf16 products lose to plain fp32.
  const bool is_slow =
      operands == DType::Float && !allow_tf32 && is_model(context.device_name(), "H20");
  const bool is_ours =
      context.target() == Target::Wgmma && operands != DType::Double && !is_slow && !forced.cublas;
  return is_ours ? Path::Hopper : Path::Cublas;
}

Route choose_route(Problem& problem, const Options& options, const Context& context) {
  const auto& split_k = options.split_k;
  const Forced& forced = options.forced;
  if (problem.k() == 0 || problem.output.alpha.is_number(0)) return {Path::EpilogueOnly};
  const bool is_ours =
      path_for(problem.a.view.dtype, problem.allow_tf32, forced, context) == Path::Hopper;
  const Math math = hopper::math_of(problem);
  // Both paths store rows fastest, but cuBLAS is batch invariant only along the rows it is given.
  const bool swaps = is_ours ? may_swap(math, split_k.has_value()) : !split_k;
  if (problem.output.out.stride.row == 1 && problem.size.col > 1 && swaps &&
      !problem.b.scales.by_blocks) {
    problem = problem.swapped();
  }
  const Path otherwise = is_ours ? Path::Hopper : Path::Cublas;
  if (const auto plan = light_plan_for(problem, options, otherwise, context)) {
    return {.path = plan->path, .light_plan = *plan};
  }
  if (!is_ours && !split_k) {
    return {.path = Path::Cublas,
            .packs = cublas_packs(problem, problem.a) || cublas_packs(problem, problem.b),
            .cut = cut_for_cublas(problem)};
  }
  if (!is_ours) return {Path::Cublas, !problem.a.is_aligned() || !problem.b.is_aligned()};
  if (forced.plan && !suits(*forced.plan, problem)) {
    throw std::runtime_error("gemm: the forced plan has no kernel for these operands");
  }
  if (forced.plan) return {Path::Hopper, hopper::packs(problem, *forced.plan), *forced.plan};
  return hopper_route(problem, options, context);
}

void run(Problem problem, const Options& options, Context& context) {
  if (!problem.b.segments.empty()) return run_segments(problem, options, context);
  const Route route = choose_route(problem, options, context);
  if (route.cut) {
    Options of_parts = options;
    of_parts.given_allowance = route.allowance;
    of_parts.split_k = route.split_k;
    of_parts.adds_in_place |= route.path == Path::Cublas;
    return run_parts(problem, *route.cut, of_parts, context);
  }
  if (options.keeps_product) return follow_keeping_product(route, problem, options, context);
  follow(route, problem, options, context);
}

}  // namespace torch_ext::gemm
