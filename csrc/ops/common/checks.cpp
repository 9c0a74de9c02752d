#include "ops/common/checks.h"

namespace torch_ext::ops {

std::string dtype_name(at::ScalarType dtype) {
  return c10::str("torch.", c10::getDtypeNames(dtype).first);
}

bool is_floating(at::ScalarType dtype) {
  return dtype == at::kHalf || dtype == at::kBFloat16 || dtype == at::kFloat ||
         dtype == at::kDouble;
}

void check_floating(const char* op, const char* name, at::ScalarType dtype) {
  TORCH_CHECK(is_floating(dtype), op, ": expected ", name,
              " to be float16, bfloat16, float32 or float64, got ", dtype_name(dtype));
}

void check_same_device(const char* op, Named argument, Named reference) {
  TORCH_CHECK(argument.tensor.device() == reference.tensor.device(), op, ": expected ",
              argument.name, " on the device of ", reference.name, ", ", reference.tensor.device(),
              ", got ", argument.tensor.device());
}

void check_same_dtype(const char* op, Named argument, Named reference) {
  TORCH_CHECK(argument.tensor.scalar_type() == reference.tensor.scalar_type(), op, ": expected ",
              argument.name, " to have the dtype of ", reference.name, ", ",
              dtype_name(reference.tensor.scalar_type()), ", got ",
              dtype_name(argument.tensor.scalar_type()));
}

void check_shape(const char* op, Named argument, c10::SymIntArrayRef shape) {
  const auto sizes = argument.tensor.sym_sizes();
  TORCH_CHECK(expect_same_shape(sizes, shape), op, ": expected ", argument.name, " of shape ",
              shape, ", got ", sizes);
}

void check_broadcasts_to(const char* op, Named argument, c10::SymIntArrayRef shape) {
  const auto sizes = argument.tensor.sym_sizes();
  const auto fits = [](const c10::SymInt& size, const c10::SymInt& target) {
    return is_known_one(size) || expect_equal(size, target);
  };
  TORCH_CHECK(sizes.size() <= shape.size() &&
                  std::equal(sizes.rbegin(), sizes.rend(), shape.rbegin(), fits),
              op, ": expected ", argument.name, " to broadcast to the result's shape ", shape,
              ", got ", sizes);
}

int64_t check_dim(const char* op, int64_t dim, Named argument) {
  const int64_t rank = argument.tensor.dim();
  TORCH_CHECK(rank > 0, op, ": expected ", argument.name,
              " to have at least 1 dimension, got a 0-d tensor");
  TORCH_CHECK_INDEX(-rank <= dim && dim < rank, op, ": expected dim in [", -rank, ", ", rank - 1,
                    "] for ", argument.name, " of shape ", argument.tensor.sym_sizes(), ", got ",
                    dim);
  return dim < 0 ? dim + rank : dim;
}

void check_out(const char* op, const Tensor& out, const ResultSpec& result, Named reference) {
  check_same_device(op, {"out", out}, reference);
  TORCH_CHECK(out.scalar_type() == result.dtype, op, ": expected out to have dtype out_dtype, ",
              dtype_name(result.dtype), ", got ", dtype_name(out.scalar_type()));
  check_shape(op, {"out", out}, result.shape);
}

}  // namespace torch_ext::ops
