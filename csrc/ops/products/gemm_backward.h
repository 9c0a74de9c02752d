// Autograd for a product with gemm's epilogue. Under create_graph it is differentiable itself.
#pragma once

#include "ops/common/autograd.h"
#include "ops/products/epilogue_backward.h"
#include "ops/products/gemm_operator.h"

namespace torch_ext::ops {

// One backward pass. A subclass supplies the products, and the forward pass that prepares it:
// forward(context, a, b, args, keeps_pre_activation), where the gradients go to `a` and `b`.
class ProductBackward {
 public:
  explicit ProductBackward(AutogradContext* context);
  virtual ~ProductBackward() = default;

  variable_list run(const variable_list& grad_outputs);

 protected:
  enum Input : uint8_t { kA, kB, kC, kBias, kAlpha, kBeta, kArgs, kKeepsPreActivation, kInputs };
  // The saved tensors are the inputs' that are needed, and then these.
  static constexpr size_t kActivated = kArgs;
  static constexpr size_t kExtra = kActivated + 1;

  // Saved as one integer, since each entry of saved_data costs the host a little.
  struct Options {
    Activation activation;
    at::ScalarType operand_dtype;
    std::array<bool, 2> by_columns;
  };

  // The result, and then any pre-activation.
  template <class Op>
  static variable_list outputs_of(const Op& args, bool keeps_pre_activation) {
    if (!keeps_pre_activation) return {call(args)};
    const auto [result, pre_activation] = run_with_pre_activation(args);
    return {result, pre_activation};
  }

  // Passes the outputs on. `extra` are the subclass's, from kExtra on.
  static variable_list save(AutogradContext* context, const Tensor& a, const Tensor& b,
                            const GemmArgs& args, variable_list outputs, at::TensorList extra = {});

  virtual Tensor gradient_of(Input operand, const Tensor& grad, const Factor& alpha,
                             at::ScalarType dtype) const = 0;

  virtual Tensor kept_product() const { return {}; }

  // Unscaled. Undefined where parts of the result do not depend on it.
  virtual Tensor product_again(at::ScalarType /*dtype*/) const { return {}; }

  // The operand, with 0 wherever the product does not read it.
  virtual Tensor used_part(Input operand) const { return saved_[operand]; }

  // The pass over the gradient sums only for a bias of one row.
  virtual Tensor bias_gradient(const EpilogueBackwardArgs& /*pass*/,
                               const EpilogueGradients& out) const {
    return out.bias;
  }

  SavedInputs inputs_;
  variable_list saved_;
  std::pair<Factor, Factor> factors_;
  Options options_;

 private:
  // Sets the gradients of c, bias and beta, and returns that of the scaled product.
  Tensor through_epilogue(const Tensor& grad);
  // None where grad itself serves. A broadcast c needs a sum of its own afterwards.
  OptionalDtype dtype_for_c(const EpilogueBackwardArgs& args) const;
  // It may set an operand's gradient too.
  Tensor alpha_gradient(const Tensor& grad);
  void through_product(const Tensor& grad);

  variable_list grads_ = variable_list(kInputs);
};

template <class Op, class Backward>
struct ProductFunction : torch::autograd::Function<ProductFunction<Op, Backward>> {
  static constexpr bool is_traceable = true;

  // Autograd finds its inputs by their type, so they are named again beside `args`.
  // The pre-activation is an output, so that a second derivative can pass through it.
  static variable_list forward(AutogradContext* context, const Tensor& a, const Tensor& b,
                               const OptionalTensor& /*c*/, const OptionalTensor& /*bias*/,
                               const OptionalTensor& /*alpha*/, const OptionalTensor& /*beta*/,
                               const Op& args, bool keeps_pre_activation) {
    const at::AutoDispatchBelowADInplaceOrView below;
    return Backward::forward(context, a, b, args, keeps_pre_activation);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_outputs) {
    // Before the guard: unpacking a checkpoint's tensors runs the user's forward pass again.
    Backward pass(context);
    const BackwardGuard guard(grad_outputs[0]);
    return pass.run(grad_outputs);
  }

  static variable_list record(const Op& args, const Uncast& uncast,
                              bool gives_pre_activation = false) {
    const GemmArgs& product = Op::gemm_of(args);
    const auto& [c, alpha, beta] = product.scaling;
    // ReLU's result tells its derivative just as well as the pre-activation.
    return ProductFunction::apply(uncast.a.defined() ? uncast.a : product.a,
                                  uncast.b.defined() ? uncast.b : product.b, c, product.bias,
                                  alpha.tensor, beta.tensor, args,
                                  gives_pre_activation || is_smooth(product.activation));
  }

  static Tensor with_uncast(const Op& args, const Uncast& uncast) {
    if (!(uncast.a.defined() || uncast.b.defined()) || !tracks_gradient(args) || has_tangent(args))
      return call(args);
    return record(args, uncast)[0];
  }

  static void implement(torch::Library& library) {
    implement_packed<Op, result>(library, c10::DispatchKey::Autograd);
    implement_packed<Op, result_and_pre_activation>(library, c10::DispatchKey::Autograd,
                                                    name_with_pre_activation<Op>());
  }

 private:
  static Tensor result(const Op& args) {
    if (!tracks_gradient(args)) return call_below_autograd(args);
    if (has_tangent(args)) return call_with_tangents(args);
    return record(args, {})[0];
  }

  static std::tuple<Tensor, Tensor> result_and_pre_activation(const Op& args) {
    if (has_tangent(args)) return call_with_tangents(args, operator_with_pre_activation<Op>());
    const variable_list outputs = record(args, {}, /*gives_pre_activation=*/true);
    return {outputs[0], outputs[1]};
  }
};

}  // namespace torch_ext::ops
