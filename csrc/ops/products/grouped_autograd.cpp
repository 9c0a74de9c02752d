// The products and sums of grouped_gemm's backward pass. None reads the offsets on the host.
#include <ATen/ops/arange.h>
#include <ATen/ops/where.h>

#include "ops/products/gemm_backward.h"
#include "ops/products/grouped_operator.h"
#include "ops/reduce/operators.h"
#include "ops/splitk/operator.h"

namespace torch_ext::ops {
namespace {

class GroupedBackward final : public ProductBackward {
 public:
  using ProductBackward::ProductBackward;

  static variable_list forward(AutogradContext* context, const Tensor& a, const Tensor& b,
                               const GroupedGemmArgs& args, bool keeps_pre_activation) {
    return save(context, a, b, args.product, outputs_of(args, keeps_pre_activation), args.offsets);
  }

 private:
  Tensor gradient_of(Input operand, const Tensor& grad, const Factor& alpha,
                     at::ScalarType dtype) const override {
    const auto multiply = [&](const Tensor& x, const Tensor& y) {
      return run_grouped_gemm(
          {{.a = x, .b = y, .scaling = {.alpha = alpha}, .out_dtype = dtype}, offsets()});
    };
    const Tensor& a = saved_[kA];
    const Tensor& b = saved_[kB];
    if (!cuts_rows()) return operand == kA ? multiply(b, grad.mT()).mT() : multiply(a.mT(), grad);
    if (operand == kA) return multiply(grad, b.mT());
    // In the weight's own layout, so that autograd keeps it without a copy.
    return options_.by_columns[kB] ? multiply(grad.mT(), a).mT() : multiply(a.mT(), grad);
  }

  Tensor used_part(Input operand) const override {
    const Tensor& x = saved_[operand];
    if (x.dim() == 3) return at::where(is_filled().unsqueeze(1).unsqueeze(2), x, 0);
    const int64_t cut = operand == kA && !cuts_rows() ? 1 : 0;
    const Tensor position = at::arange(at::Scalar(x.sym_size(cut)), x.options().dtype(at::kLong));
    const Tensor is_inside =
        position.ge(offsets().select(0, 0)).logical_and(position.lt(offsets().select(0, -1)));
    return at::where(is_inside.unsqueeze(1 - cut), x, 0);
  }

  Tensor bias_gradient(const EpilogueBackwardArgs& pass,
                       const EpilogueGradients& out) const override {
    const Tensor grad = before_activation(pass, out);
    const at::ScalarType dtype = inputs_.dtype(kBias);
    if (cuts_rows()) return call(SegmentReduce{grad, "sum", offsets(), {}, 0, {}, {}, dtype});
    return at::where(is_filled().unsqueeze(1),
                     run_splitk_reduce({.partials = grad, .dim = 1, .out_dtype = dtype}), 0);
  }

  // The pre-activation's gradient, no narrower than the result's.
  static Tensor before_activation(const EpilogueBackwardArgs& pass, const EpilogueGradients& out) {
    if (pass.activation == Activation::None) return pass.grad;
    if (pass.product_dtype == pass.grad.scalar_type()) return out.product;
    return run_epilogue_backward({.grad = pass.grad,
                                  .pre_activation = pass.pre_activation,
                                  .activation = pass.activation,
                                  .product_dtype = pass.grad.scalar_type()})
        .product;
  }

  // For each group.
  Tensor is_filled() const { return offsets().slice(0, 1).gt(offsets().slice(0, 0, -1)); }

  bool cuts_rows() const { return inputs_.shape(kB).size() == 3; }
  const Tensor& offsets() const { return saved_[kExtra]; }
};

using GroupedFunction = ProductFunction<GroupedGemmArgs, GroupedBackward>;

}  // namespace

Tensor run_grouped_gemm_with_uncast(const GroupedGemmArgs& args, const Uncast& uncast) {
  return GroupedFunction::with_uncast(args, uncast);
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) { GroupedFunction::implement(library); }

}  // namespace torch_ext::ops
