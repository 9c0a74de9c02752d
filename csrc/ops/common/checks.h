// Argument checks shared by the CPU, CUDA and meta kernels. `op` starts each message.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>

#include <optional>
#include <string>

namespace torch_ext::ops {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;
using OptionalScalar = std::optional<at::Scalar>;
using OptionalDtype = std::optional<at::ScalarType>;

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

inline bool is_index(at::ScalarType dtype) { return dtype == at::kInt || dtype == at::kLong; }

inline bool is_fp8(at::ScalarType dtype) {
  return dtype == at::kFloat8_e4m3fn || dtype == at::kFloat8_e5m2;
}

void check_floating(const char* op, const char* name, at::ScalarType dtype);
void check_same_device(const char* op, Named argument, Named reference);
void check_same_dtype(const char* op, Named argument, Named reference);
void check_shape(const char* op, Named argument, c10::SymIntArrayRef shape);
void check_broadcasts_to(const char* op, Named argument, c10::SymIntArrayRef shape);

// Returns `dim` counted from the front.
int64_t check_dim(const char* op, int64_t dim, Named argument);

// The shape and type of an operator's result.
struct ResultSpec {
  c10::SymDimVector shape;
  at::ScalarType dtype;
};

void check_out(const char* op, const Tensor& out, const ResultSpec& result, Named reference);

// Whether `test` holds for any tensor among the arguments, or in a struct of arguments.h.
template <class Test, class... Arguments>
bool any_tensor(Test test, const Arguments&... arguments) {
  const auto holds = [&]<class Argument>(const Argument& argument) {
    if constexpr (std::is_base_of_v<Tensor, Argument>) {
      return argument.defined() && test(argument);
    } else if constexpr (std::is_same_v<Argument, OptionalTensor>) {
      return given(argument) && test(*argument);
    } else if constexpr (requires { Argument::fields(argument); }) {
      return std::apply([&](const auto&... members) { return any_tensor(test, members...); },
                        Argument::fields(argument));
    } else {
      return false;
    }
  };
  return (holds(arguments) || ...);
}

template <class... Arguments>
bool has_tangent(const Arguments&... arguments) {
  return any_tensor([](const Tensor& x) { return x._fw_grad(/*level=*/0).defined(); },
                    arguments...);
}

// Whether autograd, backward or forward, must see a call with these arguments.
template <class... Arguments>
bool tracks_gradient(const Arguments&... arguments) {
  return (c10::GradMode::is_enabled() &&
          any_tensor([](const Tensor& x) { return x.requires_grad(); }, arguments...)) ||
         has_tangent(arguments...);
}

// For a check: where the sizes depend on data, it is left to run time.
inline bool expect_equal(const c10::SymInt& x, const c10::SymInt& y) {
  return x.sym_eq(y).expect_true(__FILE__, __LINE__);
}

inline bool expect_same_shape(c10::SymIntArrayRef x, c10::SymIntArrayRef y) {
  return std::ranges::equal(x, y, expect_equal);
}

// Holds without a guard on a symbolic size.
inline bool is_known_one(const c10::SymInt& size) { return TORCH_GUARD_OR_FALSE(size.sym_eq(1)); }

}  // namespace torch_ext::ops
