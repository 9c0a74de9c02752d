#include "ops/gemm/backward.h"

#include <ATen/OpMathType.h>

#include <bit>

namespace torch_ext::ops {

void ProductBackward::save(AutogradContext* context, const Tensor& a, const Tensor& b,
                           const GemmArgs& args, const Tensor& activated, const Tensor& extra) {
  const auto& [c, alpha, beta] = args.scaling;
  SavedInputs::save(context, {a, b, c, args.bias, alpha.tensor, beta.tensor});
  const Tensor none;
  context->save_for_backward({b.requires_grad() || requires_grad(alpha.tensor) ? args.a : none,
                              a.requires_grad() || requires_grad(alpha.tensor) ? args.b : none,
                              requires_grad(beta.tensor) ? c.value_or(none) : none, none,
                              alpha.tensor.value_or(none), beta.tensor.value_or(none),
                              args.activation != Activation::None ? activated : none, extra});
  save_numbers(context, args.scaling);
  const Options options{
      args.activation, args.b.scalar_type(), {is_by_columns(a), is_by_columns(b)}};
  context->saved_data["options"] = std::bit_cast<int32_t>(options);
  context->set_materialize_grads(false);
}

ProductBackward::ProductBackward(AutogradContext* context)
    : inputs_(context),
      saved_(context->get_saved_variables()),
      factors_(saved_factors(context, saved_[kAlpha], saved_[kBeta])),
      options_(
          std::bit_cast<Options>(static_cast<int32_t>(context->saved_data["options"].toInt()))) {}

variable_list ProductBackward::run(const variable_list& grad_outputs) {
  Tensor grad = grad_outputs[0];
  // Only a second derivative reaches the pre-activation.
  if (grad_outputs.size() > 1 && grad_outputs[1].defined()) {
    grad =
        grad.defined()
            ? activate_backward(options_.activation, grad, saved_[kActivated]).add(grad_outputs[1])
            : grad_outputs[1];
    options_.activation = Activation::None;
  }
  if (grad.defined()) through_product(through_epilogue(grad));
  return std::move(grads_);
}

Tensor ProductBackward::through_epilogue(const Tensor& grad) {
  const at::ScalarType dtype = options_.operand_dtype;
  const bool activates = options_.activation != Activation::None;
  EpilogueBackwardArgs args{
      .grad = grad, .activation = options_.activation, .beta = factors_.second};
  if (activates) args.pre_activation = saved_[kActivated];
  const bool packs_twice = grad.is_cuda() && inputs_.needs_grad(kA) && inputs_.needs_grad(kB) &&
                           needs_padding(grad.sym_size(-1), dtype);
  if ((inputs_.needs_grad(kA) || inputs_.needs_grad(kB) || inputs_.needs_grad(kAlpha)) &&
      (activates || grad.scalar_type() != dtype || packs_twice)) {
    args.product_dtype = dtype;
  }
  if (inputs_.needs_grad(kBias) && inputs_.shape(kBias).size() == 1)
    args.bias_dtype = inputs_.dtype(kBias);
  if (saved_[kC].defined() && inputs_.needs_grad(kBeta)) {
    args.c = saved_[kC];
    args.beta_dtype = inputs_.dtype(kBeta);
  }
  if (inputs_.needs_grad(kC)) args.c_dtype = dtype_for_c(args);

  const EpilogueGradients out = run_epilogue_backward(args);
  if (inputs_.needs_grad(kBias)) grads_[kBias] = bias_gradient(args, out);
  if (inputs_.needs_grad(kBeta)) grads_[kBeta] = as_gradient_of(saved_[kBeta], out.beta);
  if (inputs_.needs_grad(kC)) {
    grads_[kC] = scaled_sum_to(args.c_dtype ? out.c : grad, args.c_dtype ? Factor{} : args.beta,
                               inputs_.shape(kC), inputs_.dtype(kC));
  }
  return args.product_dtype ? out.product : grad;
}

OptionalDtype ProductBackward::dtype_for_c(const EpilogueBackwardArgs& args) const {
  const Tensor& grad = args.grad;
  const bool activates = options_.activation != Activation::None;
  if (!BroadcastDims(grad.sym_sizes(), inputs_.shape(kC), grad.dim()).summed.empty()) {
    return activates ? OptionalDtype(at::toOpMathType(options_.operand_dtype)) : std::nullopt;
  }
  if (!activates && args.beta.is_number(1) && grad.scalar_type() == inputs_.dtype(kC))
    return std::nullopt;
  return inputs_.dtype(kC);
}

void ProductBackward::through_product(const Tensor& grad) {
  if (inputs_.needs_grad(kAlpha)) {
    // sum(grad * (a @ b)) = sum(b * (a^T @ grad)), so an operand's unscaled gradient yields
    // alpha's too: no third product, and no division by an alpha that may be 0.
    const Input operand = inputs_.needs_grad(kA) && !inputs_.needs_grad(kB) ? kA : kB;
    const auto stored = [&](const Tensor& x) { return options_.by_columns[operand] ? x.mT() : x; };
    const EpilogueGradients out = run_epilogue_backward(
        {.grad = stored(gradient_of(operand, grad, {}, at::toOpMathType(options_.operand_dtype))),
         .c = stored(used_part(operand)),
         .beta = factors_.first,
         .c_dtype =
             inputs_.needs_grad(operand) ? OptionalDtype(inputs_.dtype(operand)) : std::nullopt,
         .beta_dtype = inputs_.dtype(kAlpha)});
    grads_[kAlpha] = as_gradient_of(saved_[kAlpha], out.beta);
    if (out.c.defined()) grads_[operand] = stored(out.c);
  }
  for (const Input operand : {kA, kB}) {
    if (inputs_.needs_grad(operand) && !grads_[operand].defined()) {
      grads_[operand] = gradient_of(operand, grad, factors_.first, inputs_.dtype(operand));
    }
  }
}

}  // namespace torch_ext::ops
