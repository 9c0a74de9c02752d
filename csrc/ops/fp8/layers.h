// linear, mlp and moe with precision="fp8".
#pragma once

#include "ops/gemm/autocast.h"

namespace torch_ext::ops {

struct GemmArgs;
struct MlpArgs;
struct MoeArgs;

// Of an input [..., M, K] and a transposed weight, with autograd.
Tensor fp8_product(const GemmArgs& args, const Uncast& uncast);

// These take checked arguments. The gradients go to the tensors of `differentiated`, and with null,
// nothing is kept for a backward pass.
Tensor fp8_mlp(const MlpArgs& args, const MlpArgs* differentiated);
Tensor fp8_moe(const MoeArgs& args, const MoeArgs* differentiated);

// In differentiable operators. Only the forward pass is rounded.
Tensor fp8_mlp_formula(const MlpArgs& args);
Tensor fp8_moe_formula(const MoeArgs& args);

}  // namespace torch_ext::ops
