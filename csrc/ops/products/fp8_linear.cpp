// One layer in FP8. It keeps its input only as the weight's gradient reads it. The weight is
// quantised again in the backward pass: a kept copy would undo FSDP's sharding.
#include "ops/products/fp8_linear.h"

#include "ops/products/fp8_backward.h"
#include "ops/products/gemm_backward.h"
#include "ops/quantize/precision.h"

namespace torch_ext::ops {
namespace {

at::ScalarType result_dtype(const GemmArgs& args) {
  return args.out_dtype.value_or(args.a.scalar_type());
}

ScaledArgs quantized_layer(const Quantized& input, GemmArgs args) {
  args.out_dtype = result_dtype(args);
  return product_of(input, quantize(args.b.t(), {kWeightGrain}).plain, args, {}, args.a);
}

Tensor layer_formula(GemmArgs args) {
  const at::ScalarType dtype = result_dtype(args);
  args.a = rounded_to_fp8(args.a, Grain::Row);
  args.b = rounded_to_fp8(args.b.t(), kWeightGrain).t();
  for (OptionalTensor* addend : {&args.scaling.c, &args.bias}) {
    if (given(*addend)) *addend = (*addend)->to(at::kFloat);
  }
  args.out_dtype.reset();
  return run_gemm(args).to(dtype);
}

// Of the input, saved_[kA] has the values and saved_[kExtra] the scales.
class Fp8Backward final : public ProductBackward {
 public:
  using ProductBackward::ProductBackward;

 private:
  Tensor gradient_of(Input operand, const Tensor& grad, const Factor& alpha,
                     at::ScalarType dtype) const override {
    GemmArgs epilogue{.scaling = {.alpha = alpha}, .out_dtype = dtype};
    if (needs_formula(grad)) {
      epilogue.a = operand == kA ? grad : as_rows(used_part(kA)).t();
      epilogue.b = operand == kA ? saved_[kB].t() : as_rows(grad);
      return run_gemm(epilogue);
    }
    // Each layout has one reader, and is freed before the other product is allocated.
    Layouts& layouts = quantized(grad);
    if (operand == kB) {
      return weight_gradient_of(std::exchange(layouts.transposed, {}), input(),
                                !options_.by_columns[kB], epilogue)
          .t();
    }
    const Layouts weight = quantize(saved_[kB].t(), {.transposed = kWeightGrain});
    return run_scaled_gemm(
        product_of(std::exchange(layouts.plain, {}), weight.transposed, epilogue, {}, grad));
  }

  Tensor used_part(Input operand) const override {
    if (operand == kB) return saved_[kB];
    return restored_input(input(), inputs_, options_.operand_dtype);
  }

  // Once for both products. alpha's gradient may take either.
  Layouts& quantized(const Tensor& grad) const {
    const auto grain_for = [&](Input operand) {
      return only_if(inputs_.needs_grad(operand) || inputs_.needs_grad(kAlpha), Grain::Row);
    };
    if (!grad_) grad_ = quantize(as_rows(grad), {grain_for(kA), grain_for(kB)});
    return *grad_;
  }

  Quantized input() const { return {saved_[kA], saved_[kExtra]}; }

  mutable std::optional<Layouts> grad_;
};

struct Fp8Function : torch::autograd::Function<Fp8Function> {
  static constexpr bool is_traceable = true;

  // As in ProductFunction.
  static variable_list forward(AutogradContext* context, const Tensor& a, const Tensor& b,
                               const OptionalTensor& /*c*/, const OptionalTensor& /*bias*/,
                               const OptionalTensor& alpha, const OptionalTensor& /*beta*/,
                               GemmArgs args, bool keeps_pre_activation) {
    const at::AutoDispatchBelowADInplaceOrView below;
    const bool keeps_input = b.requires_grad() || requires_grad(alpha);
    const Layouts input =
        quantize(as_rows(args.a), {Grain::Row, only_if(keeps_input, kTransposedInputGrain)});
    const ScaledArgs product = quantized_layer(input.plain, args);
    variable_list outputs(keeps_pre_activation ? 2 : 1);
    if (keeps_pre_activation) {
      std::tie(outputs[0], outputs[1]) = run_with_pre_activation<ScaledGemm>(product);
    } else {
      outputs[0] = run_scaled_gemm(product);
    }
    args.a = input.transposed.values;
    ProductBackward::save(context, a, b, args, outputs.back(), input.transposed.scales);
    return outputs;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_outputs) {
    return ProductFunction<Gemm, Fp8Backward>::backward(context, grad_outputs);
  }
};

}  // namespace

Tensor fp8_product(const GemmArgs& args, const Uncast& uncast) {
  check_quantizable("linear", {"input", args.a});
  Gemm::check(args, std::nullopt);
  // torch.func refuses C++ autograd.
  if (has_tangent(args) ||
      c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode)) {
    return layer_formula(args);
  }
  if (!tracks_gradient(args)) {
    return run_scaled_gemm(quantized_layer(quantize(as_rows(args.a), {Grain::Row}).plain, args));
  }
  const auto& [c, alpha, beta] = args.scaling;
  return Fp8Function::apply(uncast.a.defined() ? uncast.a : args.a,
                            uncast.b.defined() ? uncast.b : args.b, c, args.bias, alpha.tensor,
                            beta.tensor, args, is_smooth(args.activation))[0];
}

}  // namespace torch_ext::ops
