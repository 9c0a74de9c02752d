// The first layer of an MLP in FP8, with the step after it.
#pragma once

#include "ops/quantize/quantize.h"

namespace torch_ext::ops {

// It gives the values and the scales of the hidden values, and the pre-activations if it keeps
// them.
struct HiddenLayer {
  static constexpr const char* kName = "_fp8_hidden_layer";
  // With Grain::Row, and with kWeightGrain. The gate's rows come first.
  Quantized input, weight;
  TensorOrNone bias;
  // Of the pre-activations.
  at::ScalarType dtype = at::kBFloat16;
  bool is_gated = false;
  Gating gating;
  bool keeps = false;

  static auto fields(auto& x) {
    return std::tie(x.input.values, x.input.scales, x.weight.values, x.weight.scales, x.bias,
                    x.dtype, x.is_gated, x.gating.activation, x.keeps, x.gating.limit,
                    x.gating.up_offset);
  }

  std::tuple<Tensor, Tensor, Tensor> run() const;
};

// In the product's epilogue. It returns false, having done nothing, if that does not serve the
// call.
bool hidden_layer_cuda(const HiddenLayer& layer, const Quantized& hidden,
                       const Tensor& pre_activations);

}  // namespace torch_ext::ops
