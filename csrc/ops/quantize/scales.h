// Scales that stand for blocks of values.
#pragma once

#include "kernels/gemm/math.h"
#include "ops/common/checks.h"

namespace torch_ext::ops {

using gemm::kScaleBlock;

inline c10::SymInt count_blocks(const c10::SymInt& size) {
  return (size + kScaleBlock - 1) / kScaleBlock;
}

// Repeats a scale along one of the last two dimensions, if it stands for blocks there.
Tensor spread_over_blocks(const Tensor& scale, int64_t dim, const c10::SymInt& size);

// In fp32.
Tensor dequantize(const Tensor& values, const Tensor& scale);

}  // namespace torch_ext::ops
