// The backward pass of gemm. It calls only differentiable operators, so it has a backward itself.
#include "ops/common/autograd.h"

#include <ATen/OpMathType.h>

#include "ops/gemm/operator.h"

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
    return operand.permute(order).flatten(static_cast<int64_t>(dims.kept.size()), -2);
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

bool is_by_columns(const Tensor& matrix) {
  return is_known_one(matrix.sym_stride(-2)) && !is_known_one(matrix.sym_stride(-1));
}

struct GemmFunction : torch::autograd::Function<GemmFunction> {
  static constexpr bool is_traceable = true;
  enum : uint8_t { kA, kB, kC, kBias, kAlpha, kBeta, kArgs, kInputs };

  // The tensors are named again beside `args` because autograd finds its inputs by their type.
  static Tensor forward(AutogradContext* context, const Tensor& a, const Tensor& b,
                        const OptionalTensor& c, const OptionalTensor& bias,
                        const OptionalTensor& alpha, const OptionalTensor& beta,
                        const GemmArgs& args) {
    const at::AutoDispatchBelowADInplaceOrView below;
    Tensor result = run_gemm(args);
    SavedInputs::save(context, {a, b, c, bias, alpha, beta});
    const Tensor none;
    context->save_for_backward({b.requires_grad() || requires_grad(alpha) ? a : none,
                                a.requires_grad() || requires_grad(alpha) ? b : none,
                                requires_grad(beta) ? c.value_or(none) : none, none,
                                alpha.value_or(none), beta.value_or(none)});
    save_numbers(context, args.scaling);
    context->saved_data["a_by_columns"] = is_by_columns(a);
    context->saved_data["b_by_columns"] = is_by_columns(b);
    return result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_outputs) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const SavedInputs inputs(context);
    const variable_list saved = context->get_saved_variables();
    auto& data = context->saved_data;
    const auto [alpha, beta] = saved_factors(context, saved[kAlpha], saved[kBeta]);
    const Tensor& grad = grad_outputs[0];
    variable_list grads(kInputs);

    const at::ScalarType dtype = inputs.dtype(kA);
    Tensor narrow;
    const auto gradient_of = [&](int operand, const Factor& factor, at::ScalarType result_dtype) {
      if (!narrow.defined()) narrow = grad.to(dtype);
      return operand == kA ? operand_gradient(narrow, saved[kB].mT(), factor, inputs.shape(kA),
                                              data["a_by_columns"].toBool(), result_dtype)
                           : operand_gradient(saved[kA].mT(), narrow, factor, inputs.shape(kB),
                                              data["b_by_columns"].toBool(), result_dtype);
    };
    if (inputs.needs_grad(kAlpha)) {
      // sum(grad * (a @ b)) = sum(b * (a^T @ grad)), so an operand's unscaled gradient yields
      // alpha's too: no third product, and no division by an alpha that may be 0.
      const int operand = inputs.needs_grad(kA) && !inputs.needs_grad(kB) ? kA : kB;
      const Tensor unscaled = gradient_of(operand, {}, at::toOpMathType(dtype));
      grads[kAlpha] = factor_gradient(unscaled, saved[operand], saved[kAlpha]);
      if (inputs.needs_grad(operand)) {
        grads[operand] =
            is_by_columns(unscaled)
                ? scaled_sum_to(unscaled.mT(), alpha, unscaled.mT().sym_sizes(), dtype).mT()
                : scaled_sum_to(unscaled, alpha, unscaled.sym_sizes(), dtype);
      }
    }
    for (const int operand : {kA, kB}) {
      if (inputs.needs_grad(operand) && !grads[operand].defined()) {
        grads[operand] = gradient_of(operand, alpha, dtype);
      }
    }
    if (inputs.needs_grad(kC))
      grads[kC] = scaled_sum_to(grad, beta, inputs.shape(kC), inputs.dtype(kC));
    if (inputs.needs_grad(kBias)) {
      grads[kBias] = scaled_sum_to(grad, {}, inputs.shape(kBias), inputs.dtype(kBias));
    }
    if (inputs.needs_grad(kBeta)) grads[kBeta] = factor_gradient(grad, saved[kC], saved[kBeta]);
    return grads;
  }
};

Tensor gemm_autograd(const GemmArgs& args) {
  const auto& [c, alpha, beta] = args.scaling;
  return apply_if_tracked<GemmFunction, run_gemm>(args, args.a, args.b, c, args.bias, alpha.tensor,
                                                  beta.tensor);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  GemmOperator::wrap<gemm_autograd>(library, c10::DispatchKey::Autograd);
}

}  // namespace torch_ext::ops
