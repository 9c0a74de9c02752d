// The first layer of an MLP in FP8, whose epilogue quantises the hidden values.
#pragma once

#include "kernels/epilogues/launcher.h"
#include "kernels/fp8/quantize.h"

namespace torch_ext::fp8 {

// The product is the pre-activations, of whole blocks of columns, and b has a scale for each block.
// `hidden` has one for each row. It gives the bits of the product and quantize_hidden, or returns
// false, having done nothing, where those must do the work.
bool hidden_layer(epilogues::Product product, const blocks::Gating& gating, const Quantized& hidden,
                  Context& context);

}  // namespace torch_ext::fp8
