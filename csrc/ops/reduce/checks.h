// Argument checks of the reductions.
#pragma once

#include "kernels/reduce/transforms.h"
#include "ops/common/checks.h"

namespace torch_ext::ops {

struct CheckedReduction {
  reduce::Reduction reduction;
  at::ScalarType dtype;
};

reduce::Op parse_op(const char* caller, std::string_view op);
inline bool is_arg(std::string_view op) { return op == "argmin" || op == "argmax"; }
inline bool is_linear(std::string_view op) { return op == "sum" || op == "mean"; }

// Of min, max, prod or logsumexp.
inline reduce::TransformKind gradient_kind(std::string_view op) {
  using enum reduce::TransformKind;
  return op == "prod" ? ProductGradient : op == "logsumexp" ? Softmax : ExtremeGradient;
}

CheckedReduction check_reduction(const char* caller, const Tensor& x, std::string_view op,
                                 const OptionalScalar& initial, const OptionalScalar& empty_value,
                                 OptionalDtype out_dtype);

// Floating, int32 or int64.
void check_values(const char* caller, Named values);

// A one-dimensional int32 or int64 tensor on the device of `values`.
void check_indices(const char* caller, Named indices, Named values);

// Returns the number of segments.
c10::SymInt check_offsets(const char* caller, const Tensor& offsets, const OptionalTensor& ends,
                          Named values);

// These read the indices, which synchronises on CUDA, and name the first bad position.
void validate_offsets(const char* caller, const Tensor& offsets, const OptionalTensor& ends,
                      int64_t rows);
void validate_lengths(const char* caller, const Tensor& lengths, int64_t rows);
void validate_ids(const char* caller, const Tensor& ids, int64_t count);

}  // namespace torch_ext::ops
