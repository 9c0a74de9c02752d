// mlp in FP8. It keeps the pre-activations, and its input only transposed and in FP8.
#include <ATen/ops/cat.h>

#include "ops/blocks/two_layers.h"
#include "ops/common/layer_checks.h"
#include "ops/mlp/node.h"

namespace torch_ext::ops {
namespace {

MlpArgs with_whole_blocks(MlpArgs args) {
  args.up = padded_to_blocks(args.up, -2);
  args.gate = padded_to_blocks(args.gate, -2);
  args.down = padded_to_blocks(args.down, -1);
  args.up_bias = padded_to_blocks(args.up_bias, -1);
  args.gate_bias = padded_to_blocks(args.gate_bias, -1);
  return args;
}

TwoLayers layers_of(const Tensor& up, const Tensor& down, const Tensor& gate,
                    Activation activation) {
  return gate.defined() ? TwoLayers{gate, up, down, true, activation}
                        : TwoLayers{up, {}, down, false, activation};
}

OptionalTensor joined_bias(const MlpArgs& args) {
  if (!given(args.gate) || !(given(args.gate_bias) || given(args.up_bias))) return args.up_bias;
  const auto or_zeros = [&](const OptionalTensor& bias) {
    return given(bias) ? *bias : args.up.new_zeros_symint({args.up.sym_size(0)});
  };
  return at::cat({or_zeros(args.gate_bias), or_zeros(args.up_bias)});
}

// The result and the pre-activations.
std::pair<Tensor, Tensor> run_layers(const MlpArgs& args, const Quantized& input) {
  const TwoLayers layers =
      layers_of(args.up, args.down, args.gate.value_or(Tensor()), args.activation);
  const Tensor pre_activations = layers.pre_activations(input, joined_bias(args));
  const Tensor result = layers.result(
      pre_activations,
      {.scaling = {.c = args.residual}, .bias = args.down_bias, .out_dtype = args.result_dtype()},
      args.input);
  return {args.input.dim() == 1 ? result.squeeze(0) : result, pre_activations};
}

class Fp8MlpBackward : public MlpNode {
 public:
  using MlpNode::MlpNode;

 private:
  // saved_[kInput] has the values of the transposed input, and this their scales.
  static constexpr size_t kInputScales = kPreActivations + 1;

  Quantized transposed_input() const { return {saved_[kInput], saved_[kInputScales]}; }

  Tensor input() const override {
    return restored_input(transposed_input(), inputs_, saved_[kUp].scalar_type());
  }

  Tensor formula(const MlpArgs& args) const override { return fp8_mlp_formula(args); }

  void through_layers(const Tensor& grad) override {
    const TwoLayers::Gradients found =
        layers_of(saved_[kUp], saved_[kDown], saved_[kGate], activation_)
            .backward(grad, saved_[kPreActivations],
                      {inputs_.dtype_if_wanted(kInput), dtype_for(kUp, kGate),
                       inputs_.dtype_if_wanted(kDown), dtype_for(kUpBias, kGateBias)},
                      [&] { return transposed_input(); });
    if (found.input.defined()) grads_[kInput] = found.input.view_symint(inputs_.shape(kInput));
    grads_[kDown] = found.down;
    deal_out(found.first, kGate, kUp);
    deal_out(found.bias, kGateBias, kUpBias);
  }

  void deal_out(const Tensor& joined, Input of_gate, Input of_up) {
    const c10::SymInt inner = saved_[kUp].sym_size(0);
    if (inputs_.needs_grad(of_gate)) grads_[of_gate] = joined.narrow_symint(0, 0, inner);
    if (inputs_.needs_grad(of_up))
      grads_[of_up] = joined.narrow_symint(0, joined.sym_size(0) - inner, inner);
  }
};

struct Fp8MlpPasses {
  using Backward = Fp8MlpBackward;

  static MlpForwardResults forward(const MlpArgs& args, bool /*first_layers_learn*/) {
    const Layouts input = quantize(as_rows(args.input), {Grain::Row, kTransposedInputGrain});
    const auto [result, pre_activations] = run_layers(args, input.plain);
    return {result,
            input.transposed.values,
            args.up_bias,
            args.gate_bias,
            {pre_activations, input.transposed.scales}};
  }
};

}  // namespace

Tensor fp8_mlp(const MlpArgs& args, const MlpArgs* differentiated) {
  const MlpArgs padded = with_whole_blocks(args);
  if (differentiated == nullptr) {
    return run_layers(padded, quantize(as_rows(args.input), {Grain::Row}).plain).first;
  }
  return MlpFunction<Fp8MlpPasses>::record(
      padded, differentiated == &args ? padded : with_whole_blocks(*differentiated));
}

Tensor fp8_mlp_formula(const MlpArgs& args) {
  const auto layer = [](const Tensor& input, const Tensor& weight, const OptionalTensor& bias) {
    const Tensor product = run_gemm({.a = as_rows(rounded_to_fp8(input, Grain::Row)),
                                     .b = rounded_to_fp8(weight, kWeightGrain).t()});
    return given(bias) ? product.add(*bias) : product;
  };
  const auto first = [&](const Tensor& weight, const OptionalTensor& bias) {
    return layer(args.input, weight, bias).to(args.input.scalar_type());
  };
  const Tensor hidden = hidden_of(args.activation, first(args.up, args.up_bias),
                                  given(args.gate) ? first(*args.gate, args.gate_bias) : Tensor());
  const Tensor result =
      layer(hidden, args.down, args.down_bias).view_symint(layer_shape(args.input, args.down));
  return (given(args.residual) ? result.add(*args.residual) : result).to(args.result_dtype());
}

}  // namespace torch_ext::ops
