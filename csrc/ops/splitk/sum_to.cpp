#include "ops/splitk/sum_to.h"

#include "ops/common/autograd.h"
#include "ops/splitk/operator.h"

namespace torch_ext::ops {

Tensor scaled_sum_to(const Tensor& x, const Factor& factor, c10::SymIntArrayRef shape,
                     at::ScalarType dtype) {
  const BroadcastDims dims(x.sym_sizes(), shape, x.dim());
  if (dims.summed.empty() && factor.is_number(1)) {
    // Autograd would take a view for a fresh tensor, and keep it as a gradient without a copy.
    return x.dim() == std::ssize(shape) ? x.to(dtype)
                                        : x.to(dtype, false, /*copy=*/true).view_symint(shape);
  }
  c10::DimVector order = dims.summed;
  order.append(dims.kept);
  c10::SymDimVector stacked{dims.summed_size};
  stacked.append(shape.begin(), shape.end());
  return run_splitk_reduce({.partials = x.permute(order).reshape_symint(stacked),
                            .scaling = {.alpha = factor},
                            .out_dtype = dtype});
}

}  // namespace torch_ext::ops
