#include "ops/products/gemm_backward.h"

#include <ATen/OpMathType.h>

#include <bit>

#include "ops/common/device.h"
#include "ops/splitk/operator.h"

namespace torch_ext::ops {
namespace {

// Whether the backward products are likely to copy the gradient. Our kernels read one of 16 bits
// where it lies, and any in a thin product.
bool is_packed(const Tensor& grad, const c10::SymInt& k, at::ScalarType dtype) {
  constexpr int64_t kThin = 64;
  const c10::SymInt n = grad.sym_size(-1);
  const bool is_thin = TORCH_STATICALLY_KNOWN_TRUE(k.sym_le(kThin).sym_or(n.sym_le(kThin)));
  return grad.is_cuda() && !is_thin &&
         (c10::elementSize(dtype) > 2 || !can(grad.device(), Ability::Multiply, dtype)) &&
         needs_padding(n, dtype);
}

}  // namespace

variable_list ProductBackward::save(AutogradContext* context, const Tensor& a, const Tensor& b,
                                    const GemmArgs& args, variable_list outputs,
                                    at::TensorList extra) {
  const auto& [c, alpha, beta] = args.scaling;
  SavedInputs::save(context, {a, b, c, args.bias, alpha.tensor, beta.tensor});
  const Tensor none;
  variable_list saved{b.requires_grad() || requires_grad(alpha.tensor) ? args.a : none,
                      a.requires_grad() || requires_grad(alpha.tensor) ? args.b : none,
                      requires_grad(beta.tensor) ? c.value_or(none) : none,
                      none,
                      alpha.tensor.value_or(none),
                      beta.tensor.value_or(none),
                      args.activation != Activation::None ? outputs.back() : none};
  saved.insert(saved.end(), extra.begin(), extra.end());
  saved.resize(std::max(saved.size(), kExtra + 1));
  SavedInputs::save_tensors(context, std::move(saved), {kB});
  save_numbers(context, args.scaling);
  const Options options{
      args.activation, args.b.scalar_type(), {is_by_columns(a), is_by_columns(b)}};
  context->saved_data["options"] = std::bit_cast<int32_t>(options);
  context->set_materialize_grads(false);
  return outputs;
}

ProductBackward::ProductBackward(AutogradContext* context)
    : inputs_(context),
      saved_(inputs_.tensors()),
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
  const bool packs_twice = inputs_.needs_grad(kA) && inputs_.needs_grad(kB) &&
                           is_packed(grad, inputs_.shape(kA).back(), dtype);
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

// sum(grad * (a @ b)) = sum(b * (a^T @ grad)), so an operand's unscaled gradient yields alpha's
// too: no third product, and no division by an alpha that may be 0. But that gradient is wide, so a
// much smaller matrix is worth a product of its own.
Tensor ProductBackward::alpha_gradient(const Tensor& grad) {
  const at::ScalarType wide = at::toOpMathType(options_.operand_dtype);
  const auto size = [&](Input input) { return c10::multiply_integers(inputs_.shape(input)); };
  const Input smaller = TORCH_STATICALLY_KNOWN_TRUE(size(kA).sym_lt(size(kB))) ? kA : kB;
  const Input larger = smaller == kA ? kB : kA;
  Tensor product = kept_product();
  if (!product.defined() &&
      TORCH_STATICALLY_KNOWN_TRUE(size(smaller).sym_gt(grad.sym_numel() * 16))) {
    product = product_again(wide);
  }
  if (product.defined()) {
    return run_epilogue_backward({.grad = product, .c = grad, .beta_dtype = inputs_.dtype(kAlpha)})
        .beta;
  }
  const bool takes_larger =
      inputs_.needs_grad(larger) && !inputs_.needs_grad(smaller) &&
      !TORCH_STATICALLY_KNOWN_TRUE(size(larger).sym_gt((size(smaller) + grad.sym_numel()) * 2));
  const Input operand = takes_larger ? larger : smaller;
  const auto stored = [&](const Tensor& x) { return options_.by_columns[operand] ? x.mT() : x; };
  const EpilogueGradients out =
      run_epilogue_backward({.grad = stored(gradient_of(operand, grad, {}, wide)),
                             .c = stored(used_part(operand)),
                             .beta = factors_.first,
                             .c_dtype = inputs_.dtype_if_wanted(operand),
                             .beta_dtype = inputs_.dtype(kAlpha)});
  if (out.c.defined()) grads_[operand] = stored(out.c);
  return out.beta;
}

void ProductBackward::through_product(const Tensor& grad) {
  if (inputs_.needs_grad(kAlpha))
    grads_[kAlpha] = as_gradient_of(saved_[kAlpha], alpha_gradient(grad));
  for (const Input operand : {kA, kB}) {
    if (inputs_.needs_grad(operand) && !grads_[operand].defined()) {
      grads_[operand] = gradient_of(operand, grad, factors_.first, inputs_.dtype(operand));
    }
  }
}

}  // namespace torch_ext::ops
