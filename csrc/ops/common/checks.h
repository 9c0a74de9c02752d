// Argument checks shared by the CPU, CUDA and meta kernels. `op` starts each message.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>

#include <optional>
#include <string>

namespace torch_ext::ops {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

inline bool given(const OptionalTensor& tensor) { return tensor.has_value() && tensor->defined(); }

// A tensor and the name under which the user passed it.
struct Named {
  const char* name;
  const Tensor& tensor;
};

// As Python spells it: "torch.float32".
std::string dtype_name(at::ScalarType dtype);

// fp16, bf16, fp32 or fp64.
bool is_floating(at::ScalarType dtype);

void check_floating(const char* op, const char* name, at::ScalarType dtype);
void check_same_device(const char* op, Named argument, Named reference);
void check_same_dtype(const char* op, Named argument, Named reference);
void check_broadcasts_to(const char* op, Named argument, c10::SymIntArrayRef shape);

// Returns `dim` counted from the front.
int64_t check_dim(const char* op, int64_t dim, Named argument);

// The shape and type of an operator's result.
struct ResultSpec {
  c10::SymDimVector shape;
  at::ScalarType dtype;
};

void check_out(const char* op, const Tensor& out, const ResultSpec& result, Named reference);

// Whether autograd, backward or forward, must see a call with this argument.
inline bool tracks_gradient(const Tensor& tensor) {
  return tensor.defined() && ((tensor.requires_grad() && c10::GradMode::is_enabled()) ||
                              tensor._fw_grad(/*level=*/0).defined());
}

inline bool tracks_gradient(const OptionalTensor& tensor) {
  return tensor.has_value() && tracks_gradient(*tensor);
}

template <class NoTensor>
bool tracks_gradient(const NoTensor& /*argument*/) {
  return false;
}

template <class... Arguments>
bool any_tracks_gradient(const Arguments&... arguments) {
  return (tracks_gradient(arguments) || ...);
}

// For a check: where the sizes depend on data, it is left to run time.
inline bool expect_equal(const c10::SymInt& x, const c10::SymInt& y) {
  return x.sym_eq(y).expect_true(__FILE__, __LINE__);
}

// Holds without a guard on a symbolic size.
inline bool is_known_one(const c10::SymInt& size) { return TORCH_GUARD_OR_FALSE(size.sym_eq(1)); }

}  // namespace torch_ext::ops
