// The products of gemm's backward pass.
#include <ATen/OpMathType.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/TensorUtils.h>

#include "ops/products/gemm_backward.h"
#include "ops/splitk/operator.h"

namespace torch_ext::ops {
namespace {

// An operand [..., K, N] with some of its batch dimensions moved into K.
class Folded {
 public:
  Folded(Tensor operand, const BroadcastDims& dims, int64_t rank)
      : by_columns_(is_by_columns(operand)) {
    while (operand.dim() < rank) operand = operand.unsqueeze(0);
    c10::DimVector order = dims.kept;
    order.append(dims.summed);
    order.push_back(rank - 2);
    for (const int64_t d : dims.kept) shape_.push_back(operand.sym_size(d));
    shape_.push_back(dims.summed_size * operand.sym_size(-2));
    // A copy that transposes would take several times as long.
    order.insert(order.begin() + (by_columns_ ? std::ssize(dims.kept) : rank - 1), rank - 1);
    shape_.insert(shape_.end() - (by_columns_ ? 1 : 0), operand.sym_size(-1));
    permuted_ = operand.permute(order);
  }

  c10::SymInt copied_bytes() const {
    const bool is_view =
        at::detail::computeStride(permuted_.sym_sizes(), permuted_.sym_strides(), shape_)
            .has_value();
    return is_view ? 0 : permuted_.sym_nbytes();
  }

  Tensor get() const {
    // Not flatten, which is_grads_batched cannot batch.
    const Tensor folded = permuted_.reshape_symint(shape_);
    return by_columns_ ? folded.mT() : folded;
  }

 private:
  bool by_columns_;
  Tensor permuted_;
  c10::SymDimVector shape_;
};

// Whether the operand has that whole batch dimension, and would still have contiguous rows along it
// or along its `side`.
bool may_become_k(const Tensor& operand, int64_t side, int64_t dim, const c10::SymInt& size) {
  return operand.dim() >= -dim && TORCH_STATICALLY_KNOWN_TRUE(operand.sym_size(dim).sym_eq(size)) &&
         (is_known_one(operand.sym_stride(side)) || is_known_one(operand.sym_stride(dim)));
}

// alpha * x @ y, summed down to `shape` with one rounding. The batch dimensions to sum over are
// moved into K, unless the copies for that outsize the products themselves.
Tensor product_summed_to(Tensor x, Tensor y, const Factor& alpha, c10::SymIntArrayRef shape,
                         at::ScalarType dtype) {
  const int64_t rank = std::max(x.dim(), y.dim());
  c10::SymDimVector full(rank, 1);
  for (const Tensor* operand : {&x, &y}) {
    for (int64_t d = -operand->dim(); d < -2; ++d) {
      if (is_known_one(full[rank + d])) full[rank + d] = operand->sym_size(d);
    }
  }
  const BroadcastDims dims(full, shape, rank - 2);
  if (!dims.summed.empty()) {
    const Folded of_x(x.mT(), dims, rank);
    const Folded of_y(y, dims, rank);
    const at::ScalarType wide = at::toOpMathType(x.scalar_type());
    // The longest of the dimensions to sum over becomes K, which leaves the fewest products.
    int64_t longest = -1;
    c10::SymInt length = x.sym_size(-1);
    c10::SymInt count = dims.summed_size;
    for (const int64_t d : dims.summed) {
      if (may_become_k(x, -2, d - rank, full[d]) && may_become_k(y, -1, d - rank, full[d]) &&
          TORCH_STATICALLY_KNOWN_TRUE(full[d].sym_gt(length))) {
        count = count / full[d] * length;
        length = full[d];
        longest = d;
      }
    }
    const c10::SymInt product_bytes =
        c10::multiply_integers(shape) * count * static_cast<int64_t>(c10::elementSize(wide));
    if (TORCH_STATICALLY_KNOWN_TRUE(
            product_bytes.sym_lt(of_x.copied_bytes() + of_y.copied_bytes()))) {
      if (longest >= 0) {
        x = x.transpose(longest - rank, -1);
        y = y.transpose(longest - rank, -2);
      }
      return scaled_sum_to(run_gemm({.a = x, .b = y, .out_dtype = wide}), alpha, shape, dtype);
    }
    x = of_x.get().mT();
    y = of_y.get();
  }
  const Tensor product =
      run_gemm({.a = x, .b = y, .scaling = {.alpha = alpha}, .out_dtype = dtype});
  const bool has_shape = dims.summed.empty() && product.dim() == std::ssize(shape);
  return has_shape ? product : product.view_symint(shape);
}

// The same, laid out by columns if the operand is. A weight's gradient then needs no copy.
Tensor operand_gradient(const Tensor& x, const Tensor& y, const Factor& alpha,
                        c10::SymIntArrayRef shape, bool by_columns, at::ScalarType dtype) {
  if (!by_columns) return product_summed_to(x, y, alpha, shape, dtype);
  c10::SymDimVector transposed(shape);
  std::swap(transposed.end()[-1], transposed.end()[-2]);
  return product_summed_to(y.mT(), x.mT(), alpha, transposed, dtype).mT();
}

// By a tensor subclass, a dispatch mode, or the hooks of a checkpoint, which must save alike twice.
bool is_observed(const GemmArgs& args) {
  const auto& [c, alpha, beta] = args.scaling;
  return at::SavedTensorDefaultHooks::get_hooks().has_value() ||
         at::areAnyOptionalTensorSubclassLike(
             {args.a, args.b, c, args.bias, alpha.tensor, beta.tensor});
}

class GemmBackward final : public ProductBackward {
 public:
  using ProductBackward::ProductBackward;

  static variable_list forward(AutogradContext* context, const Tensor& a, const Tensor& b,
                               const GemmArgs& args, bool keeps_pre_activation) {
    if (keeps_pre_activation || !keeps_product(a, b, args))
      return save(context, a, b, args, outputs_of(args, keeps_pre_activation));
    static const auto op = GemmOperator::handle<std::tuple<Tensor, Tensor>>("_with_product");
    const auto [result, product] = call(args, op);
    return save(context, a, b, args, {result}, product);
  }

 private:
  // Where only alpha learns, no other product yields its gradient. An observer gets the usual
  // operator, and so does a product that would outsize its operands.
  static bool keeps_product(const Tensor& a, const Tensor& b, const GemmArgs& args) {
    const OptionalTensor& alpha = args.scaling.alpha.tensor;
    if (!requires_grad(alpha) || a.requires_grad() || b.requires_grad() || args.split_k ||
        alpha->device() != a.device() || is_observed(args)) {
      return false;
    }
    const c10::SymInt values = c10::multiply_integers(args.check().shape);
    const size_t bytes =
        values.expect_int() * c10::elementSize(at::toOpMathType(args.a.scalar_type()));
    return bytes <= args.a.nbytes() + args.b.nbytes();
  }

  Tensor kept_product() const override { return saved_[kExtra]; }

  Tensor gradient_of(Input operand, const Tensor& grad, const Factor& alpha,
                     at::ScalarType dtype) const override {
    return operand_gradient(operand == kA ? grad : saved_[kA].mT(),
                            operand == kA ? saved_[kB].mT() : grad, alpha, inputs_.shape(operand),
                            options_.by_columns[operand], dtype);
  }

  Tensor product_again(at::ScalarType dtype) const override {
    return run_gemm({.a = saved_[kA], .b = saved_[kB], .out_dtype = dtype});
  }
};

using GemmFunction = ProductFunction<GemmArgs, GemmBackward>;

}  // namespace

Tensor run_gemm_with_uncast(const GemmArgs& args, const Uncast& uncast) {
  return GemmFunction::with_uncast(args, uncast);
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) { GemmFunction::implement(library); }

}  // namespace torch_ext::ops
