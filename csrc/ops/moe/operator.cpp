// Schemas and autocast of moe.
#include "ops/moe/moe.h"

namespace torch_ext::ops {

// expert_weights stay as they are, since the sum reads them in fp32.
Moe Moe::autocast() {
  for (OptionalTensor* bias : {&up_bias, &down_bias}) autocast_addend(*bias, input.device().type());
  Moe to = *this;
  autocast_pair(input, to.input);
  autocast_pair(up, to.up);
  autocast_pair(down, to.down);
  return to;
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  const std::string positional =
      "Tensor input, Tensor expert_ids, Tensor expert_weights, Tensor up, Tensor down";
  const std::string gate_options = c10::str(kGatingOptions, ", bool interleaved=False");
  const std::string keywords =
      "str activation='silu', Tensor? up_bias=None, Tensor? down_bias=None, str? precision=None, " +
      gate_options;
  BlockOperator<Moe>::define(library, positional, keywords);
  define_step<MoeForward>(library, "(" + positional + ", " + keywords +
                                       ") -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)");
  define_step<MoeDownBackward>(
      library,
      "(Tensor grad, Tensor pre_activations, Tensor expert_ids, Tensor expert_weights, "
      "Tensor down, Tensor? down_bias, Tensor[] routing, str activation, "
      "bool wants_pre_activations, bool wants_weights, ScalarType? down_dtype, "
      "ScalarType? bias_dtype, bool by_columns, " +
          gate_options + ") -> (Tensor, Tensor, Tensor, Tensor)");
  define_step<MoeUpBackward>(
      library,
      "(Tensor grad, Tensor input, Tensor up, Tensor[] routing, ScalarType? input_dtype, "
      "ScalarType? up_dtype, ScalarType? bias_dtype, bool by_columns) -> (Tensor, Tensor, Tensor)");
}

}  // namespace torch_ext::ops
