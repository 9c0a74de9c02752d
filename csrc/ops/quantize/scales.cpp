#include "ops/quantize/scales.h"

namespace torch_ext::ops {

Tensor spread_over_blocks(const Tensor& scale, int64_t dim, const c10::SymInt& size) {
  const c10::SymInt own = scale.sym_size(dim);
  if (is_known_one(own) || TORCH_GUARD_OR_FALSE(own.sym_eq(size))) return scale;
  return scale.repeat_interleave(kScaleBlock, dim).narrow_symint(dim, 0, size);
}

Tensor dequantize(const Tensor& values, const Tensor& scale) {
  return values.to(at::kFloat)
      .mul(spread_over_blocks(spread_over_blocks(scale, -1, values.sym_size(-1)), -2,
                              values.sym_size(-2)));
}

}  // namespace torch_ext::ops
