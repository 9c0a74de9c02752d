// The option of the blocks that multiplies in FP8.
#pragma once

#include "ops/common/arguments.h"

namespace torch_ext::ops {

// Own is that of the operands.
enum class Precision : uint8_t { Own, Fp8 };

template <>
struct Field<Precision> {
  using Flat = std::optional<std::string_view>;

  static Precision parse(const char* op, Flat name) {
    TORCH_CHECK(name.value_or("fp8") == "fp8", op,
                ": expected precision to be None or 'fp8', got '", name.value_or(""), "'");
    return name ? Precision::Fp8 : Precision::Own;
  }
  static Flat flatten(Precision precision) {
    return precision == Precision::Fp8 ? Flat("fp8") : std::nullopt;
  }
};

inline void check_quantizable(const char* op, Named input) {
  const at::ScalarType dtype = input.tensor.scalar_type();
  TORCH_CHECK(is_floating(dtype) && dtype != at::kDouble, op, ": expected ", input.name,
              " to be float16, bfloat16 or float32 for precision='fp8', got ", dtype_name(dtype));
}

}  // namespace torch_ext::ops
