// The option of the blocks that multiplies in FP8.
#pragma once

#include "ops/common/checks.h"

namespace torch_ext::ops {

using PrecisionName = std::optional<std::string_view>;

inline bool names_fp8(const char* op, PrecisionName precision) {
  TORCH_CHECK(precision.value_or("fp8") == "fp8", op,
              ": expected precision to be None or 'fp8', got '", precision.value_or(""), "'");
  return precision.has_value();
}

inline PrecisionName precision_name(bool is_fp8) {
  return is_fp8 ? PrecisionName("fp8") : std::nullopt;
}

inline void check_quantizable(const char* op, Named input) {
  const at::ScalarType dtype = input.tensor.scalar_type();
  TORCH_CHECK(is_floating(dtype) && dtype != at::kDouble, op, ": expected ", input.name,
              " to be float16, bfloat16 or float32 for precision='fp8', got ", dtype_name(dtype));
}

}  // namespace torch_ext::ops
