// The operator mlp.
#pragma once

#include "ops/blocks/block.h"
#include "ops/blocks/two_layers.h"
#include "ops/products/adapters.h"

namespace torch_ext::ops {

// What the second layer takes.
struct Hidden {
  Operand values;
  Terms terms;
};

// A pass through the adapters of up and the gate, and through that of down.
struct MlpAdapters {
  Adapters first, down;

  explicit operator bool() const { return first || down; }
};

struct Mlp {
  static constexpr const char* kName = "mlp";
  static constexpr const char* kPositional = "Tensor input, Tensor up, Tensor down";
  static std::string keywords();
  Tensor input;  // [..., H]
  Tensor up;     // [I, H]
  Tensor down;   // [N, I]
  OptionalTensor gate, up_bias, gate_bias, down_bias, residual;
  Gating gating;
  Precision precision = Precision::Own;
  // No argument: if set, the autograd node leaves the second layer undone, and its input here.
  Hidden* hidden = nullptr;
  // Of up, the gate and down. They are arguments only of LoraMlp.
  PerLayer adapters;
  // The first two are the halves of one. Otherwise the gate's mask is drawn first.
  bool is_joined = false;
  // No arguments, but as in Layers. Beside the first, `input` needs no values.
  Layouts* quantized_input = nullptr;
  KeptWeights* kept_weights = nullptr;

  static auto fields(auto& x) {
    return std::tie(x.input, x.up, x.down, x.gate, x.up_bias, x.gate_bias, x.down_bias,
                    x.gating.activation, x.residual, x.precision, x.gating.limit,
                    x.gating.up_offset);
  }

  ResultSpec check() const;
  Tensor run() const;
  Tensor unfused() const;
  Tensor differentiate(const Mlp& to) const;
  Mlp autocast();

  at::ScalarType result_dtype() const {
    const at::ScalarType dtype = input.scalar_type();
    return given(residual) ? c10::promoteTypes(dtype, residual->scalar_type()) : dtype;
  }

  // As FP8 needs them, with an inner width of whole blocks.
  Mlp padded() const;
  std::unique_ptr<TwoLayers> layers(Terms terms = {}, Tensor hidden_grad = {}) const;
  MlpAdapters adapter_passes() const;
  Factors biases() const { return {up_bias.value_or(Tensor()), gate_bias.value_or(Tensor())}; }
  GemmArgs last_epilogue() const {
    return {.scaling = {.c = residual}, .bias = down_bias, .out_dtype = result_dtype()};
  }
  TwoLayers::Forward forward(bool keeps) const {
    return layers()->forward(input, biases(), last_epilogue(), keeps);
  }
  // The same in two halves, with any adapters.
  TwoLayers::Forward first_half(MlpAdapters& passes, bool keeps, Hidden& between) const;
  Tensor second_half(Hidden between) const;
};

// With adapters. Not in FP8. Its weights may be deferred, as in dequantized.h.
struct LoraMlp : Mlp {
  static constexpr const char* kName = "_lora_mlp";

  static auto fields(auto& x) {
    return std::tuple_cat(Mlp::fields(x), adapter_fields(x.adapters), std::tie(x.is_joined));
  }

  Tensor unfused() const;
  Tensor differentiate(const LoraMlp& to) const;
  LoraMlp autocast() { return {Mlp::autocast()}; }
};

// Not in FP8. The result, and the pre-activations as OwnLayers keeps them.
struct MlpForward : Mlp {
  static constexpr const char* kName = "_mlp_forward";

  std::tuple<Tensor, Tensor> run() const;
};

}  // namespace torch_ext::ops
