// The products of gemm's backward pass.
#include "ops/gemm/backward.h"

namespace torch_ext::ops {
namespace {

// alpha * x @ y, summed down to `shape`. The batch dimensions to sum over are moved into K, which
// takes one product and one rounding.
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
  const auto fold_into_rows = [&](Tensor operand) {
    while (operand.dim() < rank) operand = operand.unsqueeze(0);
    c10::DimVector order = dims.kept;
    order.append(dims.summed);
    order.append({rank - 2, rank - 1});
    c10::SymDimVector folded;
    for (const int64_t d : dims.kept) folded.push_back(operand.sym_size(d));
    folded.append({dims.summed_size * operand.sym_size(-2), operand.sym_size(-1)});
    // Not flatten, which is_grads_batched cannot batch.
    return operand.permute(order).reshape_symint(folded);
  };
  if (!dims.summed.empty()) {
    x = fold_into_rows(x.mT()).mT();
    y = fold_into_rows(y);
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

class GemmBackward final : public ProductBackward {
 public:
  using ProductBackward::ProductBackward;

  static Tensor offsets_of(const GemmArgs& /*args*/) { return {}; }

 private:
  Tensor gradient_of(Input operand, const Tensor& grad, const Factor& alpha,
                     at::ScalarType dtype) const override {
    return operand_gradient(operand == kA ? grad : saved_[kA].mT(),
                            operand == kA ? saved_[kB].mT() : grad, alpha, inputs_.shape(operand),
                            options_.by_columns[operand], dtype);
  }
};

using GemmFunction = ProductFunction<Gemm, GemmBackward>;

}  // namespace

Tensor run_gemm_with_gradients_for(const GemmArgs& args, const Tensor& a, const Tensor& b) {
  return GemmFunction::with_gradients_for(args, a, b);
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) { GemmFunction::implement(library); }

}  // namespace torch_ext::ops
