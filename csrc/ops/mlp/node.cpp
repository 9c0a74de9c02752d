#include "ops/mlp/node.h"

#include "ops/splitk/sum_to.h"

namespace torch_ext::ops {

MlpNode::MlpNode(AutogradContext* context)
    : inputs_(context),
      saved_(inputs_.tensors()),
      activation_(static_cast<Activation>(context->saved_data["activation"].toInt())) {}

variable_list MlpNode::run(const Tensor& grad) {
  if (needs_formula(grad)) {
    variable_list leading(saved_.begin(), saved_.begin() + kDownBias);
    leading[kInput] = input();
    for (const Input bias : {kUpBias, kGateBias}) {
      if (leading[bias].defined() || !inputs_.is_given(bias)) continue;
      leading[bias] = inputs_.zeros_for(bias, grad.options().dtype(inputs_.dtype(bias)));
    }
    grads_ = gradients_by_formula(leading, inputs_, grad, [&](const variable_list& x) {
      return formula({x[kInput],
                      x[kUp],
                      x[kDown],
                      as_optional(x[kGate]),
                      as_optional(x[kUpBias]),
                      as_optional(x[kGateBias]),
                      {},
                      activation_});
    });
    grads_.resize(kInputs);
  }
  const BackwardGuard guard(grad);
  for (const Input addend : {kDownBias, kResidual}) {
    if (!inputs_.needs_grad(addend)) continue;
    grads_[addend] = scaled_sum_to(grad, {}, inputs_.shape(addend), inputs_.dtype(addend));
  }
  if (!needs_formula(grad)) through_layers(as_rows(grad));
  return std::move(grads_);
}

OptionalDtype MlpNode::dtype_for(Input first, Input second) const {
  OptionalDtype dtype;
  for (const Input input : {first, second}) {
    if (!inputs_.needs_grad(input)) continue;
    dtype = c10::promoteTypes(dtype.value_or(inputs_.dtype(input)), inputs_.dtype(input));
  }
  return dtype;
}

}  // namespace torch_ext::ops
