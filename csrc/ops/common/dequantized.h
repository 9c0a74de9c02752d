// A 4-bit weight of bitsandbytes, dequantised into scratch memory. Its storage remembers how it was
// made, so that a backward pass makes it again and keeps none of it.
#pragma once

#include <ATen/core/ivalue.h>

#include "ops/common/checks.h"

namespace torch_ext::ops {

// An autograd node's.
using SavedData = ska::flat_hash_map<std::string, c10::IValue>;

// Of one of the node's inputs, if that is a view of what _dequantized gave.
bool save_recipe(const Tensor& weight, size_t input, SavedData& saved);
// Undefined if none was saved.
Tensor made_again(size_t input, const SavedData& saved);

// A `deferred` weight has only its shape and its recipe, until this makes it. Only _lora_mlp may be
// given one. Any other tensor passes through.
Tensor in_memory(const Tensor& weight);

}  // namespace torch_ext::ops
