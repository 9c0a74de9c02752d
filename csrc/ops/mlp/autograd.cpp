// The autograd node of mlp. As in PyTorch, it keeps no bias, and the input only for a weight's
// sake. In FP8 it keeps the input only transposed and quantised.
#include <ATen/SavedTensorHooks.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/empty_strided.h>

#include "ops/common/layer_checks.h"
#include "ops/mlp/mlp.h"
#include "ops/products/scaled.h"
#include "ops/splitk/operator.h"

namespace torch_ext::ops {
namespace {

struct MlpNode {
  enum Input : uint8_t { kInput, kUp, kDown, kGate, kUpBias, kGateBias, kDownBias, kResidual };
  // These are saved in the places of the two addends. Only FP8 has the second.
  static constexpr size_t kPreActivations = kDownBias, kInputScales = kResidual;

  static Tensor forward(AutogradContext* context, const Mlp& args, const Mlp& to) {
    variable_list saved = tensors_of(args);
    const TwoLayers::Forward pass = run(args);
    saved[kPreActivations] = pass.pre_activations;
    if (args.precision == Precision::Fp8) {
      saved[kInput] = pass.input.layouts.transposed.values;
      saved[kInputScales] = pass.input.layouts.transposed.scales;
    } else {
      if (!to.up.requires_grad() && !requires_grad(to.gate)) saved[kInput].reset();
      saved[kUpBias] = saved[kGateBias] = saved[kInputScales] = Tensor();
    }
    SavedInputs::save_tensors(context, std::move(saved), {kUp, kDown, kGate});
    save_gating(context, args.gating);
    return pass.result;
  }

  static variable_list backward(AutogradContext* context, const SavedInputs& inputs,
                                const Tensor& grad) {
    const variable_list saved = inputs.tensors();
    const Mlp args = with_tensors(
        Mlp{.gating = saved_gating(context),
            .precision = saved[kInputScales].defined() ? Precision::Fp8 : Precision::Own},
        at::TensorList(saved).slice(0, kDownBias));
    variable_list grads;
    if (needs_formula(grad)) grads = by_formula(args, saved, inputs, grad);
    const BackwardGuard guard(grad);
    if (!needs_formula(grad)) grads = through_layers(args, saved, inputs, grad);
    for (const Input addend : {kDownBias, kResidual}) {
      grads.push_back(inputs.needs_grad(addend)
                          ? scaled_sum_to(grad, {}, inputs.shape(addend), inputs.dtype(addend))
                          : Tensor());
    }
    return grads;
  }

 private:
  static TwoLayers::Forward run(const Mlp& args) {
    if (args.hidden != nullptr) {
      const KernelGuard guard;
      auto pass = args.layers()->first_forward(args.input, args.biases(), /*keeps=*/true);
      *args.hidden = std::exchange(pass.hidden, {});
      const auto shape = layer_shape(args.input, args.down);
      pass.result = at::empty_strided_symint(shape, c10::SymDimVector(shape.size(), 0),
                                             args.input.options().dtype(args.result_dtype()));
      return pass;
    }
    if (args.precision == Precision::Fp8) return args.forward(/*keeps=*/true);
    const auto [result, pre_activations] = call(MlpForward{args});
    return {result, pre_activations};
  }

  static variable_list through_layers(const Mlp& args, const variable_list& saved,
                                      const SavedInputs& inputs, const Tensor& grad) {
    const auto dtype = [&](Input input) { return inputs.dtype_if_wanted(input); };
    const Request wanted{.input = dtype(kInput),
                         .up = dtype(kUp),
                         .gate = dtype(kGate),
                         .down = dtype(kDown),
                         .up_bias = dtype(kUpBias),
                         .gate_bias = dtype(kGateBias),
                         .up_by_columns = is_by_columns(args.up),
                         .down_by_columns = is_by_columns(args.down)};
    const Operand input =
        args.precision == Precision::Fp8
            ? Operand{.layouts = {.transposed = {args.input, saved[kInputScales]}}}
            : Operand{args.input};
    const auto layers = args.layers();
    Gradients out = layers->down_backward(grad, saved[kPreActivations], wanted);
    layers->first_backward(input, inputs.shape(kInput), wanted, out);
    variable_list grads{out.input,      out.first.up, out.down,
                        out.first.gate, out.bias.up,  out.bias.gate};
    for (size_t i = 0; i < grads.size(); ++i) {
      if (!inputs.needs_grad(i)) grads[i].reset();
    }
    return grads;
  }

  // A bias that was not saved comes as zeros.
  static variable_list by_formula(const Mlp& args, const variable_list& saved,
                                  const SavedInputs& inputs, const Tensor& grad) {
    const bool is_fp8 = args.precision == Precision::Fp8;
    variable_list leading(saved.begin(), saved.begin() + kDownBias);
    if (is_fp8) {
      leading[kInput] =
          restored_input({args.input, saved[kInputScales]}, inputs, args.up.scalar_type());
    } else if (!args.input.defined()) {
      leading[kInput] = inputs.zeros_for(kInput, args.up.options());
    }
    for (const Input bias : {kUpBias, kGateBias}) {
      if (leading[bias].defined() || !inputs.is_given(bias)) continue;
      leading[bias] = inputs.zeros_for(bias, grad.options().dtype(inputs.dtype(bias)));
    }
    return gradients_by_formula(leading, inputs, grad, [&](const variable_list& x) {
      const Mlp linked = with_tensors(args, x);
      return is_fp8 ? linked.unfused() : from_kept(linked, saved[kPreActivations]);
    });
  }

  // The kept pre-activations give the values, and their layers only the derivatives.
  static Tensor from_kept(const Mlp& args, const Tensor& pre_activations) {
    const auto first = [&](int64_t index, const Tensor& weight, const OptionalTensor& bias) {
      const Tensor layer = run_gemm({.a = as_rows(args.input),
                                     .b = weight.t(),
                                     .bias = bias,
                                     .out_dtype = at::toOpMathType(weight.scalar_type())});
      const Tensor kept = pre_activations[index].slice_symint(-1, 0, weight.sym_size(0));
      return layer.sub(layer.detach()).add(kept).to(kept.scalar_type());
    };
    const Tensor hidden = hidden_of(
        args.gating, {first(0, args.up, args.up_bias),
                      given(args.gate) ? first(1, *args.gate, args.gate_bias) : Tensor()});
    return run_gemm({.a = hidden, .b = args.down.t()})
        .view_symint(layer_shape(args.input, args.down));
  }
};

// A checkpoint stops recomputing once its last tensor is saved, which for a layer is this node's.
// So under its hooks the node is recorded for an empty result, and the second layer runs
// afterwards. A tracer, a dispatch mode or a tensor subclass would not see the values arrive.
Tensor record(Mlp args, const Mlp& to) {
  const bool is_observed = any_tensor(at::isTensorSubclassLike, args) ||
                           c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer);
  if (!at::SavedTensorDefaultHooks::get_hooks() || is_observed) {
    return OperatorFunction<MlpNode>::record(args, to);
  }
  Operand hidden;
  args.hidden = &hidden;
  Tensor result = OperatorFunction<MlpNode>::record(args, to);
  const KernelGuard guard;
  result.set_data(args.layers()->down_forward(std::move(hidden), args.last_epilogue(), args.input));
  return result;
}

}  // namespace

Tensor Mlp::differentiate(const Mlp& to) const {
  if (precision == Precision::Own) return record(*this, to);
  const Mlp whole = padded();
  return record(whole, &to == this ? whole : to.padded());
}

}  // namespace torch_ext::ops
