// The plan for the product without its terms decides. If that adds up each tile from its first k to
// its last, any such plan gives the same bits, also with zeros at the end. Any other plan must run
// as it is, and the term is a product of its own.
#include "kernels/gemm/adapted.h"

#include <utility>

#include "kernels/gemm/hopper/run.h"
#include "kernels/gemm/segments.h"
#include "kernels/reduce/splitk.h"

namespace torch_ext::gemm {
namespace {

bool adds_in_order(const Plan& plan) { return plan.split_k == 1 && !plan.stream_k; }

// No address decides, as none may change the bits.
bool takes_more_steps(Problem problem, const Forced& forced, const Context& context) {
  problem.a.view.data = problem.b.view.data = nullptr;
  if (size_of(problem.a.view.dtype) != 2 || !problem.a.is_aligned() || !problem.b.is_aligned()) {
    return false;
  }
  const Route route = choose_route(problem, {.forced = forced}, context);
  return route.path == Path::Hopper && !route.cut && adds_in_order(route.plan);
}

void run_in_order(const Problem& layer, const Term& term, const Forced& forced, Context& context) {
  const Problem problem = with_terms(layer, {&term, 1});
  const Shape shape = hopper::shape_of(problem, /*split_k=*/1, context);
  hopper::run(problem, choose_plan(shape, forced), context);
}

void add_term(const Problem& layer, const Term& term, const Output& output, const Forced& forced,
              Context& context) {
  run({layer.size, term.a, term.b, output, layer.allow_tf32}, {.forced = forced}, context);
}

// A wide pre-activation is not rounded, and plays no part in the layer's route.
void run_through_pre_activation(Problem layer, const Term& term, const Forced& forced,
                                Context& context) {
  Output& first = layer.output;
  const MatrixView sums =
      allocate_matrix(layer.size, first.out.dtype, size_of(first.out.dtype), context);
  const Output last{.out = first.out,
                    .c = sums,
                    .activation = first.activation,
                    .pre_activation = std::exchange(first.pre_activation, sums)};
  run(layer, {.forced = forced}, context);
  add_term(layer, term, last, forced, context);
}

// A smooth activation must see sums that were never rounded.
void run_through_sums(Problem layer, const Term& term, const Forced& forced, Context& context) {
  const DType wide = layer.a.view.dtype == DType::Double ? DType::Double : DType::Float;
  const MatrixView sums = allocate_matrix(layer.size, wide, kVectorBytes, context);
  const Output wanted = layer.output;
  layer.output.pre_activation = sums;
  run(layer, {.forced = forced, .keeps_product = true}, context);
  add_term(layer, term, {.out = sums, .c = sums}, forced, context);
  reduce::splitk_reduce(layer.size, {sums, 1, 0}, wanted, context);
}

// Whether cuBLAS takes the same kernel with a c as without.
bool takes_addend(Problem problem, const Forced& forced, const Context& context) {
  Output& output = problem.output;
  problem.a.view.data = problem.b.view.data = output.out.data = nullptr;
  const int64_t widths =
      problem.size.col | problem.a.storage_size().col | problem.b.storage_size().col;
  if (output.c || size_of(problem.a.view.dtype) != 2 || size_of(output.out.dtype) != 2 ||
      widths * 2 % kVectorBytes != 0 || !output.out.has_whole_vectors(problem.size.col) ||
      !problem.a.is_aligned() || !problem.b.is_aligned()) {
    return false;
  }
  return choose_route(problem, {.forced = forced}, context).path == Path::Cublas;
}

// The term is usually far smaller than the product, so the sum then has one rounding that counts.
void run_term_first(Problem layer, const Term& term, const Forced& forced, Context& context) {
  layer.output.c = allocate_matrix(layer.size, layer.output.out.dtype, kVectorBytes, context);
  layer.output.beta = {};
  add_term(layer, term, {.out = layer.output.c}, forced, context);
  Forced on_cublas = forced;
  on_cublas.cublas = true;
  run(layer, {.forced = on_cublas}, context);
}

void run_one_after_the_other(Problem layer, const Term& term, const Forced& forced,
                             Context& context) {
  Output& first = layer.output;
  Output last{.out = first.out,
              .activation = std::exchange(first.activation, Activation::None),
              .pre_activation = std::exchange(first.pre_activation, {})};
  // cuBLAS would get a copy of a c that is its result. Its kernel depends on the result's
  // alignment.
  if (path_for(layer.a.view.dtype, layer.allow_tf32, forced, context) == Path::Cublas &&
      size_of(first.out.dtype) == 2 && first.out.stride_alignment() == kVectorBytes) {
    first.out = allocate_matrix(layer.size, first.out.dtype, kVectorBytes, context);
  }
  last.c = first.out;
  run(layer, {.forced = forced}, context);
  add_term(layer, term, last, forced, context);
}

void run_layer(const Problem& layer, const Term& term, const Forced& forced, Context& context) {
  if (term.is_empty()) {
    run(layer, {.forced = forced}, context);
  } else if (takes_more_steps(layer, forced, context)) {
    run_in_order(layer, term, forced, context);
  } else if (layer.output.activation != Activation::None &&
             size_of(layer.output.out.dtype) >= std::max(size_of(layer.a.view.dtype), 4)) {
    run_through_pre_activation(layer, term, forced, context);
  } else if (is_smooth(layer.output.activation)) {
    run_through_sums(layer, term, forced, context);
  } else if (takes_addend(layer, forced, context)) {
    run_term_first(layer, term, forced, context);
  } else {
    run_one_after_the_other(layer, term, forced, context);
  }
}

}  // namespace

Problem with_terms(Problem problem, std::span<const Term> terms) {
  if (std::ranges::all_of(terms, &Term::is_empty)) return problem;
  const Operand whole = problem.b;
  std::vector<Operand> weights = whole.segments.empty() ? std::vector{whole} : whole.segments;
  for (const Term& term : terms) weights.push_back(term.b);
  problem.a = joined({problem.a, terms[0].a}, 1);
  problem.b = joined(std::move(weights), whole.across);
  problem.b.is_paired = whole.is_paired;
  problem.b.size.row = whole.size.row;
  return problem;
}

void run_adapted(const Problem& problem, std::span<const Term> terms, const Forced& forced,
                 Context& context) {
  if (terms.empty()) return run(problem, {.forced = forced}, context);
  const bool is_joined =
      problem.b.across > 1 && takes_one_launch(problem, {.forced = forced}, context);
  const Plan plan = is_joined ? choose_plan(hopper::shape_of(problem, 0, context), forced) : Plan{};
  if (is_joined && !adds_in_order(plan)) hopper::run(problem, plan, context);
  // A launch for each, since three weights and three terms are more segments than the kernel takes.
  for (int n = 0; n < problem.b.across; ++n) {
    const Problem layer = product_of(problem, 0, n);
    if (layer.size.col == 0) continue;
    context.with_own_scratch([&] {
      if (!is_joined) {
        run_layer(layer, terms[n], forced, context);
      } else if (adds_in_order(plan)) {
        run_in_order(layer, terms[n], forced, context);
      } else if (!terms[n].is_empty()) {
        add_term(layer, terms[n], {.out = layer.output.out, .c = layer.output.out}, forced,
                 context);
      }
    });
  }
}

}  // namespace torch_ext::gemm
