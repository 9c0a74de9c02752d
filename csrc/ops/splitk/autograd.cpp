// The backward pass of splitk_reduce, and that of any broadcast.
#include "ops/common/autograd.h"

#include <ATen/OpMathType.h>

#include "ops/splitk/operator.h"

namespace torch_ext::ops {
namespace {

struct SplitKFunction : torch::autograd::Function<SplitKFunction> {
  static constexpr bool is_traceable = true;
  enum : uint8_t { kPartials, kC, kAlpha, kBeta, kArgs, kInputs };

  static Tensor forward(AutogradContext* context, const Tensor& partials, const OptionalTensor& c,
                        const OptionalTensor& alpha, const OptionalTensor& beta,
                        const SplitKArgs& args) {
    const at::AutoDispatchBelowADInplaceOrView below;
    Tensor result = run_splitk_reduce(args);
    SavedInputs::save(context, {partials, c, alpha, beta});
    const Tensor none;
    context->save_for_backward({requires_grad(alpha) ? partials : none,
                                requires_grad(beta) ? c.value_or(none) : none, alpha.value_or(none),
                                beta.value_or(none)});
    save_numbers(context, args.scaling);
    context->saved_data["dim"] = args.dim;
    return result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_outputs) {
    const SavedInputs inputs(context);
    const variable_list saved = context->get_saved_variables();
    const auto [alpha, beta] = saved_factors(context, saved[kAlpha], saved[kBeta]);
    const int64_t dim = context->saved_data["dim"].toInt();
    const Tensor& grad = grad_outputs[0];
    variable_list grads(kInputs);
    if (inputs.needs_grad(kPartials)) {
      const Tensor scaled = scaled_sum_to(grad, alpha, grad.sym_sizes(), inputs.dtype(kPartials));
      grads[kPartials] = expand_gradient_to(scaled.unsqueeze(dim), inputs.shape(kPartials));
    }
    if (inputs.needs_grad(kAlpha)) {
      const Tensor sums =
          run_splitk_reduce({.partials = saved[kPartials],
                             .dim = dim,
                             .out_dtype = at::toOpMathType(inputs.dtype(kPartials))});
      grads[kAlpha] = as_gradient_of(saved[kAlpha], sum_of_products(grad, sums));
    }
    if (inputs.needs_grad(kC))
      grads[kC] = scaled_sum_to(grad, beta, inputs.shape(kC), inputs.dtype(kC));
    if (inputs.needs_grad(kBeta))
      grads[kBeta] = as_gradient_of(saved[kBeta], sum_of_products(grad, saved[kC]));
    return grads;
  }
};

Tensor splitk_reduce_autograd(const SplitKArgs& args) {
  const auto& [c, alpha, beta] = args.scaling;
  if (!tracks_gradient(args)) return call_below_autograd(args);
  if (has_tangent(args)) return call_with_tangents(args);
  return SplitKFunction::apply(args.partials, c, alpha.tensor, beta.tensor, args);
}

}  // namespace

Tensor scaled_sum_to(const Tensor& x, const Factor& factor, c10::SymIntArrayRef shape,
                     at::ScalarType dtype) {
  const BroadcastDims dims(x.sym_sizes(), shape, x.dim());
  if (dims.summed.empty() && factor.is_number(1)) {
    // Autograd would take a view for a fresh tensor, and keep it as a gradient without a copy.
    return x.dim() == std::ssize(shape) ? x.to(dtype)
                                        : x.to(dtype, false, /*copy=*/true).view_symint(shape);
  }
  c10::DimVector order = dims.summed;
  order.append(dims.kept);
  c10::SymDimVector stacked{dims.summed_size};
  stacked.append(shape.begin(), shape.end());
  return run_splitk_reduce({.partials = x.permute(order).reshape_symint(stacked),
                            .scaling = {.alpha = factor},
                            .out_dtype = dtype});
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  implement_packed<SplitKArgs, splitk_reduce_autograd>(library, c10::DispatchKey::Autograd);
}

}  // namespace torch_ext::ops
