#include "kernels/gemm/segments.h"

#include "kernels/gemm/hopper/run.h"

namespace torch_ext::gemm {
namespace {

std::span<const Operand> segments_of(const Operand& operand) {
  return operand.segments.empty() ? std::span(&operand, 1) : std::span(operand.segments);
}

// As PyTorch would, it rounds the sum so far to the result's type.
void add_up_segments(const Problem& problem, int n, const Options& options, Context& context) {
  const auto count = static_cast<int>(segments_of(problem.a).size());
  MatrixView sum;
  for (int k = 0; k < count; ++k) {
    Problem part = product_of(problem, k, n);
    if (part.size.col == 0) return;
    Output& output = part.output;
    if (k > 0) {
      output.c = sum;
      output.beta = {};
      output.bias = {};
    }
    if (k + 1 < count) {
      output.out = sum =
          allocate_matrix(part.size, output.out.dtype, kVectorBytes, context, /*is_result=*/true);
      output.activation = Activation::None;
      output.pre_activation = {};
    }
    run(part, options, context);
  }
}

}  // namespace

Problem product_of(const Problem& whole, int k, int n) {
  const Operand& b = segments_of(whole.b)[k * whole.b.across + n];
  Problem part{whole.size, segments_of(whole.a)[k], b, whole.output, whole.allow_tf32};
  part.size.col = b.size.row;
  Output& output = part.output;
  for (MatrixView* view : {&output.out, &output.c, &output.bias, &output.pre_activation}) {
    if (*view) view->data = view->address({.col = whole.b.first_row_of(n)});
  }
  return part;
}

// No address decides, as none may change the bits.
bool takes_one_launch(const Problem& problem, const Options& options, const Context& context) {
  const DType dtype = problem.a.view.dtype;
  const auto is_empty = [](const Operand& x) { return x.size.volume() == 0; };
  if (size_of(dtype) != 2 || path_for(dtype, false, options.forced, context) != Path::Hopper ||
      std::ranges::any_of(segments_of(problem.b), is_empty)) {
    return false;
  }
  // One by one, the sum would pass through memory.
  if (!problem.a.segments.empty()) return true;
  const auto needs_no_copy = [](Operand x) {
    x.view.data = nullptr;
    return x.is_aligned();
  };
  Problem first = product_of(problem, 0, 0);
  return needs_no_copy(problem.a) && std::ranges::all_of(problem.b.segments, needs_no_copy) &&
         choose_route(first, options, context).path == Path::Hopper;
}

Operand joined(std::vector<Operand> segments, int across) {
  if (segments.size() == 1) return segments[0];
  if (segments.size() > kMaxSegments) {
    throw std::length_error("gemm: expected an operand of at most " + std::to_string(kMaxSegments) +
                            " segments, got " + std::to_string(segments.size()));
  }
  Operand whole = segments[0];
  whole.needed_k_major = whole.k_major();
  whole.segments = std::move(segments);
  whole.across = across;
  const Operand& last = whole.segments.back();
  whole.size.row = whole.first_row_of(across - 1) + last.size.row;
  whole.size.col = whole.first_k_of(whole.along_k() - 1) + last.size.col;
  return whole;
}

Operand paired(const Operand& first, const Operand& second) {
  Operand whole = joined({first, second}, 2);
  whole.is_paired = true;
  whole.size.row = 2 * first.size.row;
  return whole;
}

void run_segments(const Problem& problem, const Options& options, Context& context) {
  if (takes_one_launch(problem, options, context)) {
    const Shape shape = hopper::shape_of(problem, options.split_k.value_or(0), context);
    return hopper::run(problem, choose_plan(shape, options.forced), context);
  }
  for (int n = 0; n < problem.b.across; ++n) {
    context.with_own_scratch([&] { add_up_segments(problem, n, options, context); });
  }
}

}  // namespace torch_ext::gemm
