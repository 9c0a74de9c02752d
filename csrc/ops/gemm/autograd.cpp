// The backward pass of gemm. Under create_graph it is differentiable itself.
#include "ops/common/autograd.h"

#include <ATen/OpMathType.h>

#include <bit>

#include "ops/gemm/epilogue_backward.h"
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

enum Input : uint8_t { kA, kB, kC, kBias, kAlpha, kBeta, kArgs, kKeepsPreActivation, kInputs };
// The saved tensors are the inputs' that are needed, and then what the activation is derived from.
constexpr size_t kActivated = kArgs;

// Saved as one integer, since each entry of saved_data costs the host a little.
struct Options {
  Activation activation;
  at::ScalarType operand_dtype;
  std::array<bool, 2> by_columns;
};

class Backward {
 public:
  explicit Backward(AutogradContext* context)
      : inputs_(context),
        saved_(context->get_saved_variables()),
        factors_(saved_factors(context, saved_[kAlpha], saved_[kBeta])),
        options_(
            std::bit_cast<Options>(static_cast<int32_t>(context->saved_data["options"].toInt()))) {}

  variable_list run(const variable_list& grad_outputs) {
    Tensor grad = grad_outputs[0];
    // Only a second derivative reaches the pre-activation.
    if (grad_outputs.size() > 1 && grad_outputs[1].defined()) {
      grad = grad.defined() ? activate_backward(options_.activation, grad, saved_[kActivated])
                                  .add(grad_outputs[1])
                            : grad_outputs[1];
      options_.activation = Activation::None;
    }
    if (grad.defined()) through_product(through_epilogue(grad));
    return std::move(grads_);
  }

 private:
  // Sets the gradients of c, bias and beta, and returns that of the scaled product.
  Tensor through_epilogue(const Tensor& grad) {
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
    if (inputs_.needs_grad(kBias)) args.bias_dtype = inputs_.dtype(kBias);
    if (saved_[kC].defined() && inputs_.needs_grad(kBeta)) {
      args.c = saved_[kC];
      args.beta_dtype = inputs_.dtype(kBeta);
    }
    if (inputs_.needs_grad(kC)) args.c_dtype = dtype_for_c(args);

    const EpilogueGradients out = run_epilogue_backward(args);
    grads_[kBias] = out.bias;
    if (inputs_.needs_grad(kBeta)) grads_[kBeta] = as_gradient_of(saved_[kBeta], out.beta);
    if (inputs_.needs_grad(kC)) {
      grads_[kC] = scaled_sum_to(args.c_dtype ? out.c : grad, args.c_dtype ? Factor{} : args.beta,
                                 inputs_.shape(kC), inputs_.dtype(kC));
    }
    return args.product_dtype ? out.product : grad;
  }

  // None where grad itself serves. A broadcast c needs a sum of its own afterwards.
  OptionalDtype dtype_for_c(const EpilogueBackwardArgs& args) const {
    const Tensor& grad = args.grad;
    const bool activates = options_.activation != Activation::None;
    if (!BroadcastDims(grad.sym_sizes(), inputs_.shape(kC), grad.dim()).summed.empty()) {
      return activates ? OptionalDtype(at::toOpMathType(options_.operand_dtype)) : std::nullopt;
    }
    if (!activates && args.beta.is_number(1) && grad.scalar_type() == inputs_.dtype(kC))
      return std::nullopt;
    return inputs_.dtype(kC);
  }

  void through_product(const Tensor& grad) {
    if (inputs_.needs_grad(kAlpha)) {
      // sum(grad * (a @ b)) = sum(b * (a^T @ grad)), so an operand's unscaled gradient yields
      // alpha's too: no third product, and no division by an alpha that may be 0.
      const Input operand = inputs_.needs_grad(kA) && !inputs_.needs_grad(kB) ? kA : kB;
      const auto stored = [&](const Tensor& x) {
        return options_.by_columns[operand] ? x.mT() : x;
      };
      const EpilogueGradients out = run_epilogue_backward(
          {.grad = stored(gradient_of(operand, grad, {}, at::toOpMathType(options_.operand_dtype))),
           .c = stored(saved_[operand]),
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

  Tensor gradient_of(Input operand, const Tensor& grad, const Factor& alpha,
                     at::ScalarType dtype) const {
    return operand_gradient(operand == kA ? grad : saved_[kA].mT(),
                            operand == kA ? saved_[kB].mT() : grad, alpha, inputs_.shape(operand),
                            options_.by_columns[operand], dtype);
  }

  SavedInputs inputs_;
  variable_list saved_;
  std::pair<Factor, Factor> factors_;
  Options options_;
  variable_list grads_ = variable_list(kInputs);
};

struct GemmFunction : torch::autograd::Function<GemmFunction> {
  static constexpr bool is_traceable = true;

  // Autograd finds its inputs by their type, so they are named again beside `args`.
  // The pre-activation is an output, so that a second derivative can pass through it.
  static variable_list forward(AutogradContext* context, const Tensor& a, const Tensor& b,
                               const OptionalTensor& c, const OptionalTensor& bias,
                               const OptionalTensor& alpha, const OptionalTensor& beta,
                               const GemmArgs& args, bool keeps_pre_activation) {
    const at::AutoDispatchBelowADInplaceOrView below;
    variable_list outputs(keeps_pre_activation ? 2 : 1);
    if (keeps_pre_activation) {
      std::tie(outputs[0], outputs[1]) = run_gemm_with_pre_activation(args);
    } else {
      outputs[0] = run_gemm(args);
    }
    SavedInputs::save(context, {a, b, c, bias, alpha, beta});
    const Tensor none;
    context->save_for_backward({b.requires_grad() || requires_grad(alpha) ? args.a : none,
                                a.requires_grad() || requires_grad(alpha) ? args.b : none,
                                requires_grad(beta) ? c.value_or(none) : none, none,
                                alpha.value_or(none), beta.value_or(none),
                                args.activation != Activation::None ? outputs.back() : none});
    save_numbers(context, args.scaling);
    const Options options{
        args.activation, args.a.scalar_type(), {is_by_columns(a), is_by_columns(b)}};
    context->saved_data["options"] = std::bit_cast<int32_t>(options);
    context->set_materialize_grads(false);
    return outputs;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_outputs) {
    // Before the guard: unpacking a checkpoint's tensors runs the user's forward pass again.
    Backward pass(context);
    const BackwardGuard guard(grad_outputs[0]);
    return pass.run(grad_outputs);
  }
};

variable_list apply_function(const GemmArgs& args, const Tensor& a, const Tensor& b,
                             bool keeps_pre_activation) {
  const auto& [c, alpha, beta] = args.scaling;
  return GemmFunction::apply(a, b, c, args.bias, alpha.tensor, beta.tensor, args,
                             keeps_pre_activation);
}

Tensor gemm_autograd(const GemmArgs& args) {
  if (!tracks_gradient(args)) {
    const at::AutoDispatchBelowADInplaceOrView below;
    return run_gemm(args);
  }
  if (has_tangent(args)) return call_flat(args, GemmOperator::call_with_tangents);
  return run_gemm_with_gradients_for(args, args.a, args.b);
}

std::tuple<Tensor, Tensor> gemm_with_pre_activation_autograd(const GemmArgs& args) {
  if (has_tangent(args)) {
    static const auto op = GemmOperator::handle<std::tuple<Tensor, Tensor>>("_with_pre_activation");
    return call_flat(args, [](const auto&... flat) { return call_with_tangents(op, flat...); });
  }
  const variable_list outputs = apply_function(args, args.a, args.b, true);
  return {outputs[0], outputs[1]};
}

}  // namespace

Tensor run_gemm_with_gradients_for(const GemmArgs& args, const Tensor& a, const Tensor& b) {
  // ReLU's result tells its derivative just as well as the pre-activation.
  return apply_function(args, a, b, is_smooth(args.activation))[0];
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  GemmOperator::wrap<gemm_autograd>(library, c10::DispatchKey::Autograd);
  GemmOperator::wrap<gemm_with_pre_activation_autograd>(library, c10::DispatchKey::Autograd,
                                                        "_gemm_with_pre_activation");
}

}  // namespace torch_ext::ops
