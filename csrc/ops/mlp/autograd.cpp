// The autograd node of mlp. As in PyTorch, it keeps no bias, and the input only for a weight's
// sake. In FP8 it keeps the input only transposed and quantised.
#include <ATen/SavedTensorHooks.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/empty.h>

#include "ops/common/layer_checks.h"
#include "ops/mlp/mlp.h"
#include "ops/products/scaled.h"
#include "ops/splitk/operator.h"

namespace torch_ext::ops {
namespace {

struct MlpNode {
  enum Input : uint8_t { kInput, kUp, kDown, kGate, kUpBias, kGateBias, kDownBias, kResidual };
  // With adapters, their six tensors follow, and then what their passes keep. In FP8, any
  // copies of the weights do.
  static constexpr size_t kAdapters = kResidual + 1, kKept = kAdapters + 2 * kMostAdapters;
  // These are saved in the places of the two addends. Only FP8 has the second.
  static constexpr size_t kPreActivations = kDownBias, kInputScales = kResidual;

  template <class Op>
  static Tensor forward(AutogradContext* context, const Op& args, const Op& to) {
    variable_list saved = tensors_of(args);
    MlpAdapters passes = args.adapter_passes();
    KeptWeights weights;
    Mlp keeping = args;
    if (requires_grad(to.input) && args.hidden == nullptr) keeping.kept_weights = &weights;
    const TwoLayers::Forward pass = run(keeping, passes);
    saved[kPreActivations] = pass.pre_activations;
    if (args.precision == Precision::Fp8) {
      saved[kInput] = pass.input.layouts.transposed.values;
      saved[kInputScales] = pass.input.layouts.transposed.scales;
      saved.insert(saved.end(), {weights.first.values, weights.first.scales, weights.down.values,
                                 weights.down.scales});
    } else {
      const variable_list readers{to.up, to.gate.value_or(Tensor()), to.adapters[0].a,
                                  to.adapters[1].a};
      if (std::ranges::none_of(readers, [](const Tensor& x) { return requires_grad(x); }))
        saved[kInput].reset();
      saved[kUpBias] = saved[kGateBias] = saved[kInputScales] = Tensor();
    }
    if (passes) {
      passes.first.keep(saved, kAdapters);
      passes.down.keep(saved, kKept - 2);
      save_adapters(context, args.adapters);
    }
    SavedInputs::save_tensors(context, std::move(saved), {kUp, kDown, kGate});
    save_gating(context, args.gating);
    return pass.result;
  }

  static variable_list backward(AutogradContext* context, const SavedInputs& inputs,
                                const Tensor& grad) {
    const bool is_adapted = context->saved_data.count("adapters") > 0;
    variable_list saved = inputs.tensors(/*makes_again=*/!is_adapted || needs_formula(grad));
    const Mlp args = with_tensors(
        Mlp{.gating = saved_gating(context),
            .precision = saved[kInputScales].defined() ? Precision::Fp8 : Precision::Own},
        at::TensorList(saved).slice(0, kDownBias));
    MlpAdapters passes = args.adapter_passes();
    if (is_adapted) {
      PerLayer numbers;
      load_adapters(context, numbers);
      const at::TensorList kept = at::TensorList(saved).slice(kKept);
      passes = {{{numbers.data(), inputs.is_given(kGate) ? 2U : 1U}, kept, inputs, kAdapters},
                {{&numbers[2], 1}, kept.slice(Adapters::kKept), inputs, kKept - 2}};
    }
    variable_list grads;
    if (needs_formula(grad)) grads = by_formula(args, passes, saved, inputs, grad);
    const BackwardGuard guard(grad);
    if (!needs_formula(grad)) grads = through_layers(args, passes, saved, inputs, grad);
    for (const Input addend : {kDownBias, kResidual}) {
      if (!inputs.needs_grad(addend)) continue;
      grads[addend] = scaled_sum_to(grad, {}, inputs.shape(addend), inputs.dtype(addend));
    }
    return grads;
  }

 private:
  static TwoLayers::Forward run(const Mlp& args, MlpAdapters& passes) {
    if (args.hidden != nullptr) {
      const KernelGuard guard;
      auto pass = args.first_half(passes, /*keeps=*/true, *args.hidden);
      pass.result = without_values(layer_shape(args.input, args.down),
                                   args.input.options().dtype(args.result_dtype()));
      return pass;
    }
    if (passes) {
      Hidden between;
      auto pass = args.first_half(passes, /*keeps=*/true, between);
      pass.result = args.second_half(std::move(between));
      return pass;
    }
    if (args.precision == Precision::Fp8) return args.forward(/*keeps=*/true);
    const auto [result, pre_activations] = call(MlpForward{args});
    return {result, pre_activations};
  }

  // Dequantised weights are large, so each layer's are there only for its half.
  static variable_list through_layers(Mlp args, MlpAdapters& passes, variable_list& saved,
                                      const SavedInputs& inputs, const Tensor& grad) {
    const auto dtype = [&](Input input) { return inputs.dtype_if_wanted(input); };
    args.down = inputs.weight(saved, kDown);
    Request wanted{.input = dtype(kInput),
                   .up = dtype(kUp),
                   .gate = dtype(kGate),
                   .down = dtype(kDown),
                   .up_bias = dtype(kUpBias),
                   .gate_bias = dtype(kGateBias),
                   .pre_activations = passes.first.is_wanted(),
                   .hidden = passes.down.wants_input(),
                   .down_by_columns = is_by_columns(args.down)};
    const Operand input = args.precision == Precision::Fp8
                              ? Operand{.layouts = {.transposed = {args.input, saved[kInputScales],
                                                                   kTransposedInputGrain}}}
                              : Operand{args.input};
    KeptWeights weights;
    if (args.precision == Precision::Fp8) {
      const auto kept = at::TensorList(saved).slice(inputs.count());
      weights = {{kept[0], kept[1]}, {kept[2], kept[3]}};
      args.kept_weights = &weights;
    }
    variable_list grads(inputs.count());
    Gradients out = passes.down
                        ? through_adapted_down(args, passes.down, grad, saved, wanted, grads)
                        : args.layers()->down_backward(grad, saved[kPreActivations], wanted);
    saved[kPreActivations].reset();
    args.down = saved[kDown];
    args.up = inputs.weight(saved, kUp);
    args.gate = as_optional(inputs.weight(saved, kGate));
    wanted.up_by_columns = is_by_columns(args.up);
    if (passes.first && (wanted.pre_activations || wanted.input)) {
      const Tensor both = out.pre_activations.values.slice_symint(-1, 0, args.up.sym_size(0));
      variable_list factors{both[0]};
      if (given(args.gate)) factors.push_back(both[1]);
      passes.first.through_b(factors, wanted.input.has_value(), grads);
      passes.first.through_a(args.input, grads);
      if (const OptionalDtype of_input = std::exchange(wanted.input, {})) {
        out.input =
            passes.first.input_gradient(factors, {args.up, args.gate.value_or(Tensor())}, *of_input)
                .view_symint(inputs.shape(kInput));
      }
    }
    args.layers()->first_backward(input, inputs.shape(kInput), wanted, out);
    const std::array found{out.input,      out.first.up, out.down,
                           out.first.gate, out.bias.up,  out.bias.gate};
    for (size_t i = 0; i < found.size(); ++i) {
      if (inputs.needs_grad(i)) grads[i] = found.at(i);
    }
    return grads;
  }

  // A mask makes the adapter's part of the hidden values' gradient as wide as the layer's own.
  static Gradients through_adapted_down(const Mlp& args, Adapters& pass, const Tensor& upstream,
                                        const variable_list& saved, const Request& wanted,
                                        variable_list& grads) {
    const at::ScalarType dtype = args.down.scalar_type();
    const Tensor grad = as_rows(upstream).to(dtype);
    pass.through_b({grad}, wanted.passes_hidden(), grads);
    const auto layers = pass.drops() && wanted.passes_hidden()
                            ? args.layers({}, pass.input_gradient({grad}, args.down, dtype))
                            : args.layers(pass.terms_of_gradient());
    Gradients out = layers->down_backward(grad, saved[kPreActivations], wanted);
    pass.through_a(std::exchange(out.hidden.values, {}), grads);
    return out;
  }

  // A bias that was not saved comes as zeros.
  static variable_list by_formula(const Mlp& args, const MlpAdapters& passes,
                                  const variable_list& saved, const SavedInputs& inputs,
                                  const Tensor& grad) {
    const bool is_fp8 = args.precision == Precision::Fp8;
    variable_list leading(saved.begin(), saved.begin() + static_cast<int64_t>(inputs.count()));
    // The two addends get their gradients elsewhere, and the formula does not read them.
    for (const Input addend : {kDownBias, kResidual}) {
      leading[addend] = inputs.needs_grad(addend) ? at::empty({0}, grad.options()) : Tensor();
    }
    LoraMlp kept{args};
    if (passes) {
      kept.adapters = {passes.first.for_formula(0, leading),
                       given(args.gate) ? passes.first.for_formula(1, leading) : Adapter{},
                       passes.down.for_formula(0, leading)};
    }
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
      LoraMlp linked = with_tensors(kept, x);
      linked.down_bias = linked.residual = std::nullopt;
      return is_fp8 ? linked.unfused() : from_kept(linked, saved[kPreActivations]);
    });
  }

  // The kept pre-activations give the values, and their layers only the derivatives.
  static Tensor from_kept(const Mlp& args, const Tensor& pre_activations) {
    const auto first = [&](int64_t index, const Tensor& weight, const OptionalTensor& bias) {
      const Tensor own = run_gemm({.a = as_rows(args.input),
                                   .b = weight.t(),
                                   .bias = bias,
                                   .out_dtype = at::toOpMathType(weight.scalar_type())});
      const Tensor layer = args.adapters.at(index).added_to(own, args.input);
      const Tensor kept = pre_activations[index].slice_symint(-1, 0, weight.sym_size(0));
      return layer.sub(layer.detach()).add(kept).to(kept.scalar_type());
    };
    const Tensor hidden = hidden_of(
        args.gating, {first(0, args.up, args.up_bias),
                      given(args.gate) ? first(1, *args.gate, args.gate_bias) : Tensor()});
    return args.adapters[2]
        .added_to(run_gemm({.a = hidden, .b = args.down.t()}), hidden)
        .view_symint(layer_shape(args.input, args.down));
  }
};

// A checkpoint stops recomputing once its last tensor is saved, which for a layer is this node's.
// So under its hooks the node is recorded for an empty result, and the second layer runs
// afterwards. A tracer, a dispatch mode or a tensor subclass would not see the values arrive.
template <class Op>
Tensor record(Op args, const Op& to) {
  const bool is_observed = any_tensor(at::isTensorSubclassLike, args) ||
                           c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer);
  if (!at::SavedTensorDefaultHooks::get_hooks() || is_observed) {
    return OperatorFunction<MlpNode>::record(args, to);
  }
  Hidden hidden;
  args.hidden = &hidden;
  Tensor result = OperatorFunction<MlpNode>::record(args, to);
  const KernelGuard guard;
  result.set_data(args.second_half(std::move(hidden)));
  return result;
}

}  // namespace

Tensor LoraMlp::differentiate(const LoraMlp& to) const {
  TORCH_CHECK(adapter_passes(), kName, ": expected an adapter, got None");
  return record(*this, to);
}

Tensor Mlp::differentiate(const Mlp& to) const {
  if (precision == Precision::Own) return record(*this, to);
  const Mlp whole = padded();
  return record(whole, &to == this ? whole : to.padded());
}

}  // namespace torch_ext::ops
