// A 4-bit weight of bitsandbytes, dequantised into scratch memory. Its storage remembers how it was
// made, so that a backward pass makes it again and keeps none of it.
#pragma once

#include <ATen/core/ivalue.h>

#include "ops/common/checks.h"

namespace torch_ext::ops {

// None, unless `weight` is a view of what _dequantized gave.
c10::IValue recipe_for(const Tensor& weight);
Tensor made_again(const c10::IValue& recipe);

// A `deferred` weight has only its shape and its recipe, until this makes it. Only _lora_mlp may be
// given one. Any other tensor passes through.
Tensor in_memory(const Tensor& weight);

}  // namespace torch_ext::ops
