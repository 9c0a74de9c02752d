// linear with an adapter. The input's gradient is one product too.
#include "ops/blocks/block.h"
#include "ops/common/layer_checks.h"
#include "ops/products/adapters.h"
#include "ops/products/epilogue_backward.h"
#include "ops/quantize/precision.h"
#include "ops/splitk/operator.h"

namespace torch_ext::ops {
namespace {

struct LoraLinear {
  static constexpr const char *kName = "_lora_linear", *kCaller = "linear";
  Tensor input, weight;
  Scaling scaling;
  OptionalTensor bias;
  OptionalDtype out_dtype;
  std::optional<int64_t> split_k;
  Activation activation = Activation::None;
  Adapter adapter;
  Precision precision = Precision::Own;

  // They start as those of _linear.
  static auto fields(auto& x) {
    auto& [c, alpha, beta] = x.scaling;
    return std::tuple_cat(std::tie(x.input, x.weight, c, x.bias, alpha.tensor, beta.tensor,
                                   alpha.number, beta.number, x.out_dtype, x.split_k, x.activation),
                          Adapter::fields(x.adapter), std::tie(x.precision));
  }

  at::ScalarType result_dtype() const { return out_dtype.value_or(input.scalar_type()); }

  // With any other option, the layer and its adapter are products of their own.
  bool is_plain() const {
    const bool has_plain_bias =
        !given(bias) ||
        (bias->dim() == 1 && TORCH_GUARD_OR_FALSE(bias->sym_size(0).sym_eq(weight.sym_size(0))));
    return scaling.alpha.is_number(1) && scaling.beta.is_number(1) && !split_k &&
           precision == Precision::Own && has_plain_bias;
  }

  void check() const {
    check_layer(kCaller, input, {"weight", weight});
    if (given(scaling.c)) check_residual(kCaller, *scaling.c, input, weight);
    if (given(bias) && is_plain()) {
      check_bias(kCaller, {"bias", *bias}, weight.sym_size(0), {"input", input});
    }
    check_operand_or_float(kCaller, "out_dtype", result_dtype(), input);
    TORCH_CHECK(adapter, "linear: expected lora's a to be a tensor, got None");
    adapter.check(kCaller, input, weight);
  }

  // The result, and the pre-activation if a backward pass needs that.
  variable_list forward(Adapters& pass, bool keeps) const {
    pass.forward(input);
    return call(AdaptedLayer{input, weight, scaling.c, bias, out_dtype, activation,
                             keeps && is_smooth(activation), pass.terms()});
  }

  Tensor run() const {
    check();
    if (!is_plain()) return unfused().contiguous();
    Adapters pass({&adapter, 1});
    return forward(pass, /*keeps=*/false)[0];
  }

  // The layer comes first, so that it has its own bits.
  Tensor unfused() const {
    static const std::array layers{find_operator("_linear"), find_operator("_fp8_linear")};
    const at::ScalarType dtype = result_dtype();
    const bool stays_wide = is_smooth(activation) && dtype != at::kDouble;
    const GemmArgs layer{input, weight, scaling, bias, stays_wide ? at::kFloat : dtype, split_k};
    torch::jit::Stack stack = boxed(layer);
    layers.at(precision == Precision::Fp8 ? 1 : 0).callBoxed(stack);
    return adapter.added_to(stack[0].toTensor(), input,
                            {.out_dtype = dtype, .split_k = split_k, .activation = activation});
  }

  Tensor differentiate(const LoraLinear& to) const;

  LoraLinear autocast() {
    autocast_addend(scaling.c, input.device().type());
    autocast_addend(bias, input.device().type());
    adapter.autocast();
    LoraLinear to = *this;
    autocast_pair(input, to.input);
    autocast_pair(weight, to.weight);
    if (out_dtype != at::kFloat) autocast_bias_for_cublas(bias, input);
    return to;
  }
};

struct LoraNode {
  enum Input : uint8_t { kInput, kWeight, kResidual, kBias, kAlpha, kBeta, kA, kB, kKept };
  // Saved in the place of a factor that the node never has.
  static constexpr size_t kActivated = kAlpha;

  static Tensor forward(AutogradContext* context, const LoraLinear& args, const LoraLinear& to) {
    Adapters pass({&args.adapter, 1});
    const variable_list results = args.forward(pass, /*keeps=*/true);
    variable_list saved = tensors_of(args);
    if (!to.weight.requires_grad() && !to.adapter.a.requires_grad()) saved[kInput].reset();
    if (!to.input.requires_grad()) saved[kWeight].reset();
    saved[kResidual] = saved[kBias] = Tensor();
    if (args.activation != Activation::None) saved[kActivated] = results.back();
    pass.keep(saved, kA);
    SavedInputs::save_tensors(context, std::move(saved), {kWeight});
    save_adapters(context, {&args.adapter, 1});
    context->saved_data["activation"] = std::string(name_of(args.activation).value_or(""));
    return results[0];
  }

  static variable_list backward(AutogradContext* context, const SavedInputs& inputs,
                                const Tensor& upstream) {
    const variable_list saved = inputs.tensors();
    const std::string& name = context->saved_data["activation"].toStringRef();
    const Activation activation = name.empty() ? Activation::None : parse_activation(name);
    Adapter numbers;
    load_adapters(context, {&numbers, 1});
    Adapters pass({&numbers, 1}, at::TensorList(saved).slice(kKept), inputs, kA);
    if (needs_formula(upstream)) return by_formula(saved, inputs, pass, activation, upstream);

    const BackwardGuard guard(upstream);
    const at::ScalarType dtype = saved[kKept].scalar_type();
    const bool activates = activation != Activation::None;
    const bool wants_residual = inputs.needs_grad(kResidual);
    EpilogueBackwardArgs step{.grad = upstream,
                              .pre_activation = as_optional(saved[kActivated]),
                              .activation = activation,
                              .bias_dtype = inputs.dtype_if_wanted(kBias)};
    if (activates || upstream.scalar_type() != dtype) step.product_dtype = dtype;
    if (activates && wants_residual) step.c_dtype = at::toOpMathType(dtype);
    const EpilogueGradients epilogue = run_epilogue_backward(step);
    variable_list grads(kKept);
    grads[kBias] = epilogue.bias;
    if (wants_residual) {
      grads[kResidual] = scaled_sum_to(activates ? epilogue.c : upstream, {},
                                       inputs.shape(kResidual), inputs.dtype(kResidual));
    }
    const Tensor grad = as_rows(epilogue.product.defined() ? epilogue.product : upstream);
    pass.through_b({grad}, inputs.needs_grad(kInput), grads);
    pass.through_a(saved[kInput], grads);
    if (const OptionalDtype wanted = inputs.dtype_if_wanted(kWeight)) {
      grads[kWeight] = run_gemm({.a = grad.t(), .b = as_rows(saved[kInput]), .out_dtype = wanted});
    }
    if (const OptionalDtype wanted = inputs.dtype_if_wanted(kInput)) {
      grads[kInput] =
          pass.input_gradient({grad}, saved[kWeight], *wanted).view_symint(inputs.shape(kInput));
    }
    return grads;
  }

 private:
  // What was not saved comes as zeros, and the values before the activation are those that were
  // kept. ReLU's result tells its derivative just as well.
  static variable_list by_formula(const variable_list& saved, const SavedInputs& inputs,
                                  const Adapters& pass, Activation activation, const Tensor& grad) {
    const at::TensorOptions options = saved[kKept].options();
    variable_list leading(saved.begin(), saved.begin() + kKept);
    leading[kActivated].reset();
    for (const Input i : {kInput, kWeight, kResidual, kBias}) {
      if (leading[i].defined() || !inputs.is_given(i)) continue;
      leading[i] = inputs.zeros_for(i, options.dtype(inputs.dtype(i)));
      if (i <= kWeight) leading[i] = leading[i].to(options);
    }
    const LoraLinear layer{.out_dtype = grad.scalar_type(),
                           .adapter = pass.for_formula(0, leading)};
    return gradients_by_formula(leading, inputs, grad, [&](const variable_list& tensors) {
      Tensor sum = with_tensors(layer, tensors).unfused();
      if (activation == Activation::None) return sum;
      return activate(activation, sum.sub(sum.detach()).add(saved[kActivated].detach()));
    });
  }
};

Tensor LoraLinear::differentiate(const LoraLinear& to) const {
  return is_plain() ? OperatorFunction<LoraNode>::record(*this, to) : unfused();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  BlockOperator<LoraLinear>::define(
      library,
      "Tensor input, Tensor weight, Tensor? residual, Tensor? bias, Tensor? alpha_tensor, "
      "Tensor? beta_tensor, float alpha, float beta, ScalarType? out_dtype, int? split_k, "
      "str? activation, " +
          Adapter::schema(""),
      "str? precision=None");
}

}  // namespace torch_ext::ops
