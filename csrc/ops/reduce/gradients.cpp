// The gradients of the nonlinear reductions as formulas, which have derivatives themselves.
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/where.h>

#include "ops/reduce/operators.h"

namespace torch_ext::ops {
namespace {

// Differentiable formulas over segments that do not overlap.
class Formulas {
 public:
  Formulas(Tensor offsets, int64_t dim, c10::SymInt rows)
      : offsets_(std::move(offsets)), dim_(dim), rows_(std::move(rows)) {}

  Tensor reduce(const Tensor& x, std::string_view op, const OptionalScalar& initial = {}) const {
    return call(SegmentReduce{x, op, offsets_, {}, dim_, initial});
  }

  Tensor expand(const Tensor& y) const { return call(SegmentExpand{y, offsets_, {}, rows_, dim_}); }

  Tensor reduction_gradient(const Tensor& grad, const Tensor& x, std::string_view op,
                            const OptionalScalar& initial) const {
    if (op == "logsumexp") return expand(grad) * call(SegmentSoftmax{x, offsets_, dim_});
    if (op == "prod") return expand(grad) * product_of_others(x, initial);
    const Tensor wins =
        x.detach().eq(expand(reduce(x.detach(), op, initial))).logical_or(x.isnan());
    return at::where(wins, expand(grad / reduce(wins.to(at::kInt), "sum").clamp_min(1)), 0);
  }

  Tensor softmax_gradient(const Tensor& grad, const Tensor& softmax) const {
    return at::where(is_covered(softmax), softmax * (grad - expand(reduce(softmax * grad, "sum"))),
                     0);
  }

 private:
  Tensor is_covered(const Tensor& like) const {
    c10::SymDimVector shape(like.dim(), 1);
    shape[dim_] = offsets_.sym_size(0) - 1;
    return expand(like.new_ones_symint(shape)).ne(0);
  }

  // Zeros, infinities and NaNs cannot be divided out, so they are factors apart. If just one other
  // row is zero, that factor is written as the row, which carries the derivative.
  Tensor product_of_others(const Tensor& values, const OptionalScalar& initial) const {
    const Tensor x = at::where(is_covered(values), values, 1);
    const Tensor is_zero = x.eq(0);
    const Tensor ordinary =
        at::where(x.isfinite(), at::where(is_zero, 1, x), at::where(x.lt(0), -1, 1));
    const auto of_others = [&](const Tensor& terms) {
      return expand(reduce(terms, "sum")) - terms;
    };
    const auto count_others = [&](const Tensor& holds) { return of_others(holds.to(at::kInt)); };
    const Tensor zeros = count_others(is_zero);
    const Tensor zero_factor = at::where(zeros.eq(1), of_others(at::where(is_zero, x, 0)),
                                         zeros.eq(0).to(x.scalar_type()));
    using Limits = std::numeric_limits<double>;
    const Tensor other_factor =
        at::where(count_others(x.isnan()).gt(0), Limits::quiet_NaN(),
                  at::where(count_others(x.isinf()).gt(0), Limits::infinity(), 1.0));
    return expand(reduce(ordinary, "prod", initial)) / ordinary * zero_factor *
           other_factor.to(x.scalar_type());
  }

  Tensor offsets_;
  int64_t dim_;
  c10::SymInt rows_;
};

// Copies the rows of overlapping segments apart first. Their number takes a synchronisation.
Tensor gradient_with_ends(const Tensor& grad, const Tensor& x, std::string_view op,
                          const Tensor& starts, const Tensor& ends, int64_t dim,
                          const OptionalScalar& initial) {
  const Tensor lengths = ends.to(at::kLong) - starts;
  const c10::SymInt total = lengths.sum().item().toSymInt();
  const Tensor offsets =
      call(SegmentOffsets{lengths, true, lengths.sym_size(0), total, false, "segment_reduce"});
  const Tensor shifts = Formulas(offsets, 0, total).expand(starts - offsets.slice(0, 0, -1));
  const auto index = at_dim(shifts + at::arange(total, shifts.options()), dim);
  const Tensor apart =
      Formulas(offsets, dim, total).reduction_gradient(grad, x.index(index), op, initial);
  // An accumulating index_put sorts on CUDA, so it is deterministic.
  return x.new_zeros_symint(x.sym_sizes()).index_put(index, apart, /*accumulate=*/true);
}

// For softmax, x is its result.
Tensor gradient_by_formulas(SegmentGradient args) {
  auto& [grad, x, op, offsets, ends, dim, initial] = args;
  dim = check_dim("_segment_gradient", dim, {"x", x});
  const Tensor wide = widened(x);
  const Tensor upstream = grad.to(wide.scalar_type());
  const Formulas formulas(offsets, dim, x.sym_size(dim));
  if (op == "softmax") return formulas.softmax_gradient(upstream, wide).to(x.scalar_type());
  const Tensor result = given(ends)
                            ? gradient_with_ends(upstream, wide, op, offsets, *ends, dim, initial)
                            : formulas.reduction_gradient(upstream, wide, op, initial);
  return result.to(x.scalar_type());
}

// One fused operator, or, where a second derivative may follow, a formula that has one.
Tensor gradient_autograd(const SegmentGradient& args) {
  return tracks_gradient(args.grad, args.x) ? gradient_by_formulas(args)
                                            : call_below_autograd(args);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  using enum c10::DispatchKey;
  implement_packed<SegmentGradient, gradient_autograd>(library, Autograd);
  implement_packed<SegmentGradient, gradient_by_formulas>(library, FuncTorchDynamicLayerFrontMode);
}

}  // namespace torch_ext::ops
