// The backward pass of mlp.
#include "ops/blocks/mlp.h"
#include "ops/gemm/operator.h"

namespace torch_ext::ops {
namespace {

class MlpBackward {
 public:
  // The inputs up to kDownBias are saved, and then the pre-activations.
  enum Input : uint8_t { kInput, kUp, kDown, kGate, kUpBias, kGateBias, kDownBias, kResidual };
  static constexpr size_t kInputs = kResidual + 2;

  explicit MlpBackward(AutogradContext* context)
      : inputs_(context),
        saved_(context->get_saved_variables()),
        pre_activations_(saved_.back()),
        activation_(static_cast<Activation>(context->saved_data["activation"].toInt())) {
    saved_.pop_back();
  }

  variable_list run(const Tensor& grad) {
    if (needs_formula(grad)) {
      grads_ = gradients_by_formula(saved_, inputs_, grad, [&](const variable_list& x) {
        return Mlp::unfused({x[kInput],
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

 private:
  void through_layers(const Tensor& wide_grad) {
    const OptionalDtype weight_dtype = dtype_for(kUp, kGate);
    const OptionalDtype bias_dtype = dtype_for(kUpBias, kGateBias);
    const bool goes_on = inputs_.needs_grad(kInput) || weight_dtype || bias_dtype;
    if (!goes_on && !inputs_.needs_grad(kDown)) return;
    const Tensor grad = wide_grad.to(pre_activations_.scalar_type());
    Tensor grads, hidden, bias_grads;
    if (goes_on) {
      std::tie(grads, hidden, bias_grads) =
          run_mlp_hidden_backward(grad, saved_[kDown], pre_activations_, activation_,
                                  inputs_.needs_grad(kDown), bias_dtype);
    } else {
      hidden = hidden_of(activation_, pre_activations_[0],
                         saved_[kGate].defined() ? pre_activations_[1] : Tensor())
                   .unsqueeze(0);
    }
    if (inputs_.needs_grad(kDown)) {
      grads_[kDown] = weight_gradient(grad, unpadded(hidden)[0], kDown, inputs_.dtype(kDown));
      hidden.reset();
    }
    if (inputs_.needs_grad(kUpBias)) grads_[kUpBias] = bias_grads[0];
    if (inputs_.needs_grad(kGateBias)) grads_[kGateBias] = bias_grads[1];
    if (inputs_.needs_grad(kInput)) grads_[kInput] = input_gradient(grads);
    if (!weight_dtype) return;
    // One batched product for both weights.
    const int64_t first = inputs_.needs_grad(kUp) ? 0 : 1;
    const int64_t end = inputs_.needs_grad(kGate) ? 2 : 1;
    const Tensor both = weight_gradient(unpadded(grads).slice(0, first, end),
                                        as_rows(saved_[kInput]), kUp, *weight_dtype);
    for (int64_t i = first; i < end; ++i) grads_[i == 0 ? kUp : kGate] = both[i - first];
  }

  // Of a pair of inputs whose gradients are computed together.
  OptionalDtype dtype_for(Input first, Input second) const {
    OptionalDtype dtype;
    for (const Input input : {first, second}) {
      if (!inputs_.needs_grad(input)) continue;
      dtype = c10::promoteTypes(dtype.value_or(inputs_.dtype(input)), inputs_.dtype(input));
    }
    return dtype;
  }

  Tensor unpadded(const Tensor& matrices) const {
    return matrices.slice_symint(-1, 0, saved_[kUp].sym_size(0));
  }

  // Laid out like the weight, so that it is kept without a copy.
  Tensor weight_gradient(const Tensor& grad, const Tensor& input, Input weight,
                         at::ScalarType dtype) const {
    return is_by_columns(saved_[weight])
               ? run_gemm({.a = input.mT(), .b = grad, .out_dtype = dtype}).mT()
               : run_gemm({.a = grad.mT(), .b = input, .out_dtype = dtype});
  }

  Tensor input_gradient(const Tensor& grads) const {
    const at::ScalarType dtype = inputs_.dtype(kInput);
    const Tensor rows =
        saved_[kGate].defined()
            ? run_mlp_input_backward(grads, saved_[kUp], saved_[kGate], dtype)
            : run_gemm({.a = unpadded(grads)[0], .b = saved_[kUp], .out_dtype = dtype});
    return rows.view_symint(inputs_.shape(kInput));
  }

  SavedInputs inputs_;
  variable_list saved_;
  Tensor pre_activations_;
  Activation activation_;
  variable_list grads_ = variable_list(kInputs);
};

struct MlpFunction : torch::autograd::Function<MlpFunction> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& up,
                        const Tensor& down, const OptionalTensor& gate,
                        const OptionalTensor& up_bias, const OptionalTensor& gate_bias,
                        const OptionalTensor& down_bias, const OptionalTensor& residual,
                        const MlpArgs& args) {
    const at::AutoDispatchBelowADInplaceOrView below;
    const auto [result, pre_activations] = run_mlp_forward(args);
    SavedInputs::save(context, {input, up, down, gate, up_bias, gate_bias, down_bias, residual});
    const Tensor none;
    context->save_for_backward({args.input, args.up, args.down, args.gate.value_or(none),
                                args.up_bias.value_or(none), args.gate_bias.value_or(none),
                                pre_activations});
    context->saved_data["activation"] = static_cast<int64_t>(args.activation);
    return result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_outputs) {
    return MlpBackward(context).run(grad_outputs[0]);
  }
};

}  // namespace

Tensor Mlp::differentiate(const Args& args, const Args& differentiated) {
  return differentiated.with_tensors(
      [&](const auto&... tensors) { return MlpFunction::apply(tensors..., args); });
}

}  // namespace torch_ext::ops
