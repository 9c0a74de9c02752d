// One layer in FP8. It keeps its input only as the weight's gradient reads it.
#include "ops/products/gemm_backward.h"
#include "ops/products/scaled.h"
#include "ops/quantize/precision.h"

namespace torch_ext::ops {
namespace {

at::ScalarType result_dtype(const GemmArgs& args) {
  return args.out_dtype.value_or(args.a.scalar_type());
}

ScaledArgs quantized_layer(const Quantized& input, const Quantized& weight, GemmArgs args) {
  args.out_dtype = result_dtype(args);
  return product_of(input, weight, args, {}, args.a);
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

// Of the input, saved_[kA] has the values and saved_[kExtra] the scales. Any copy of the weight
// follows.
class Fp8Backward final : public ProductBackward {
 public:
  using ProductBackward::ProductBackward;

  static variable_list forward(AutogradContext* context, const Tensor& a, const Tensor& b,
                               GemmArgs args, bool keeps_pre_activation) {
    const bool keeps_input = b.requires_grad() || requires_grad(args.scaling.alpha.tensor);
    const Layouts input =
        quantize(as_rows(args.a), {Grain::Row, only_if(keeps_input, kTransposedInputGrain)});
    const Layouts weight = quantize(
        args.b.t(), weight_layouts(args.b.t().sym_sizes(), input.plain, a.requires_grad()));
    variable_list outputs =
        outputs_of(quantized_layer(input.plain, weight.plain, args), keeps_pre_activation);
    args.a = input.transposed.values;
    return save(context, a, b, args, std::move(outputs),
                {input.transposed.scales, weight.transposed.values, weight.transposed.scales});
  }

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
      // It lies as the weight does, so that autograd keeps it without a copy.
      const Quantized outer = std::exchange(layouts.transposed, {});
      return options_.by_columns[kB] ? run_scaled_gemm(product_of(outer, input(), epilogue)).t()
                                     : run_scaled_gemm(product_of(input(), outer, epilogue));
    }
    Quantized weight{saved_[kExtra + 1], saved_[kExtra + 2]};
    if (!weight) weight = quantize(saved_[kB].t(), {.transposed = kWeightGrain}).transposed;
    return run_scaled_gemm(
        product_of(std::exchange(layouts.plain, {}), weight, epilogue, {}, grad));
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

  Quantized input() const { return {saved_[kA], saved_[kExtra], kTransposedInputGrain}; }

  mutable std::optional<Layouts> grad_;
};

}  // namespace

Tensor restored_input(const Quantized& transposed, const SavedInputs& inputs,
                      at::ScalarType dtype) {
  const c10::SymIntArrayRef shape = inputs.shape(0);
  const c10::SymInt rows = c10::multiply_integers(shape.slice(0, shape.size() - 1));
  return inputs.in_place_of(0, transposed.dequantized(rows).t().reshape_symint(shape).to(dtype));
}

Tensor fp8_product(const GemmArgs& args, const Uncast& uncast) {
  check_quantizable("linear", {"input", args.a});
  args.check();
  // torch.func refuses C++ autograd.
  if (has_tangent(args) ||
      c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode)) {
    return layer_formula(args);
  }
  if (!tracks_gradient(args)) {
    const Quantized input = quantize(as_rows(args.a), {Grain::Row}).plain;
    return run_scaled_gemm(
        quantized_layer(input, quantize(args.b.t(), {kWeightGrain}).plain, args));
  }
  return ProductFunction<GemmArgs, Fp8Backward>::record(args, uncast)[0];
}

}  // namespace torch_ext::ops
