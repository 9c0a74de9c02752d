#include "ops/reduce/checks.h"

#include <ATen/ops/stack.h>

#include <array>

namespace torch_ext::ops {
namespace {

using reduce::Number;
using reduce::Op;

Number highest(at::ScalarType dtype) {
  return {std::numeric_limits<double>::infinity(), dtype == at::kInt
                                                       ? std::numeric_limits<int32_t>::max()
                                                       : std::numeric_limits<int64_t>::max()};
}

Number lowest(at::ScalarType dtype) {
  return {-highest(dtype).as<double>(), -highest(dtype).as<int64_t>() - 1};
}

Number identity(Op op, at::ScalarType dtype) {
  switch (op) {
    case Op::Sum:
      return {0, 0};
    case Op::Mean:
      return {std::numeric_limits<double>::quiet_NaN(), 0};
    case Op::Prod:
      return {1, 1};
    case Op::Min:
      return highest(dtype);
    case Op::Max:
    case Op::LogSumExp:
      return lowest(dtype);
    default:
      return {-1, -1};
  }
}

Number to_number(const char* caller, const char* name, const at::Scalar& value,
                 at::ScalarType dtype) {
  if (is_floating(dtype)) return {value.toDouble(), 0};
  const double real = value.toDouble();
  const bool whole =
      value.isIntegral(true) || (real == std::trunc(real) && std::abs(real) < 0x1p63);
  TORCH_CHECK(whole && lowest(dtype).as<int64_t>() <= value.toLong() &&
                  value.toLong() <= highest(dtype).as<int64_t>(),
              caller, ": expected ", name, " to be an integer that fits ", dtype_name(dtype),
              ", got ", value);
  return {real, value.toLong()};
}

Tensor on_host(const Tensor& indices) { return indices.to(at::kCPU, at::kLong).contiguous(); }

}  // namespace

Op parse_op(const char* caller, std::string_view op) {
  // In the order of Op.
  static constexpr auto kNames = std::to_array<std::string_view>(
      {"sum", "mean", "prod", "min", "max", "argmin", "argmax", "logsumexp"});
  const auto* found = std::ranges::find(kNames, op);
  TORCH_CHECK(found != kNames.end(), caller, ": expected op to be one of ", c10::Join(", ", kNames),
              ", got '", op, "'");
  return static_cast<Op>(found - kNames.begin());
}

void check_values(const char* caller, Named values) {
  const at::ScalarType dtype = values.tensor.scalar_type();
  TORCH_CHECK(is_floating(dtype) || is_index(dtype), caller, ": expected ", values.name,
              " to be float16, bfloat16, float32, float64, int32 or int64, got ",
              dtype_name(dtype));
}

CheckedReduction check_reduction(const char* caller, const Tensor& x, std::string_view name,
                                 const OptionalScalar& initial, const OptionalScalar& empty_value,
                                 OptionalDtype out_dtype) {
  const Op op = parse_op(caller, name);
  check_values(caller, {"x", x});
  const bool floating = is_floating(x.scalar_type());
  const bool needs_floating = op == Op::Mean || op == Op::LogSumExp;
  TORCH_CHECK(floating || !needs_floating, caller, ": expected a floating x for op '", name,
              "', got ", dtype_name(x.scalar_type()));
  const bool widens = is_arg(name) || (!floating && (op == Op::Sum || op == Op::Prod));
  const at::ScalarType natural = widens ? at::kLong : x.scalar_type();
  const at::ScalarType dtype = out_dtype.value_or(natural);
  TORCH_CHECK(is_floating(natural) ? is_floating(dtype) : is_index(dtype), caller,
              ": expected out_dtype to be ", is_floating(natural) ? "floating" : "int32 or int64",
              " for op '", name, "' of ", dtype_name(x.scalar_type()), ", got ", dtype_name(dtype));
  TORCH_CHECK(!initial || !(needs_floating || is_arg(name)), caller,
              ": expected initial only with op sum, prod, min or max, got op '", name, "'");

  const at::ScalarType narrowest = dtype == at::kInt ? dtype : natural;
  const Number start =
      initial ? to_number(caller, "initial", *initial, narrowest) : identity(op, narrowest);
  return {
      {op, start, empty_value ? to_number(caller, "empty_value", *empty_value, narrowest) : start},
      dtype};
}

void check_indices(const char* caller, Named indices, Named values) {
  TORCH_CHECK(is_index(indices.tensor.scalar_type()), caller, ": expected ", indices.name,
              " to be int32 or int64, got ", dtype_name(indices.tensor.scalar_type()));
  TORCH_CHECK(indices.tensor.dim() == 1, caller, ": expected ", indices.name,
              " to have 1 dimension, got shape ", indices.tensor.sym_sizes());
  check_same_device(caller, indices, values);
}

c10::SymInt check_offsets(const char* caller, const Tensor& offsets, const OptionalTensor& ends,
                          Named values) {
  check_indices(caller, {"offsets", offsets}, values);
  c10::SymInt entries = offsets.sym_size(0);
  if (!given(ends)) {
    TORCH_SYM_CHECK(
        entries.sym_ge(1), caller,
        ": expected offsets to have one more entry than there are segments, got an empty tensor");
    return entries - 1;
  }
  check_indices(caller, {"ends", *ends}, values);
  TORCH_CHECK(expect_equal(ends->sym_size(0), entries), caller, ": expected ends to have the ",
              entries, " entries of offsets, got ", ends->sym_size(0));
  return entries;
}

void validate_offsets(const char* caller, const Tensor& offsets, const OptionalTensor& ends,
                      int64_t rows) {
  const Tensor host = on_host(given(ends) ? at::stack({offsets, *ends}) : offsets);
  const int64_t count = offsets.size(0);
  const int64_t* begin = host.const_data_ptr<int64_t>();
  const int64_t* end = given(ends) ? begin + count : nullptr;
  for (int64_t i = 0; i < count; ++i) {
    TORCH_CHECK(0 <= begin[i] && begin[i] <= rows, caller,
                ": expected offsets from 0 to the number of rows, ", rows, ", got offsets[", i,
                "] = ", begin[i]);
    if (end != nullptr) {
      TORCH_CHECK(begin[i] <= end[i] && end[i] <= rows, caller, ": expected ends[", i,
                  "] from its offset, ", begin[i], ", to the number of rows, ", rows, ", got ",
                  end[i]);
    } else {
      TORCH_CHECK(i == 0 || begin[i - 1] <= begin[i], caller,
                  ": expected offsets that do not decrease, got offsets[", i, "] = ", begin[i],
                  " after ", begin[i - 1]);
    }
  }
}

void validate_lengths(const char* caller, const Tensor& lengths, int64_t rows) {
  const Tensor host = on_host(lengths);
  const int64_t* length = host.const_data_ptr<int64_t>();
  for (int64_t i = 0, left = rows; i < host.numel(); left -= length[i++]) {
    TORCH_CHECK(length[i] >= 0, caller, ": expected lengths that are not negative, got lengths[", i,
                "] = ", length[i]);
    TORCH_CHECK(length[i] <= left, caller,
                ": expected lengths to add up to at most the number of rows, ", rows,
                ", got lengths[", i, "] = ", length[i], " with ", left, " rows left");
  }
}

void validate_ids(const char* caller, const Tensor& ids, int64_t count) {
  const Tensor host = on_host(ids);
  const int64_t* id = host.const_data_ptr<int64_t>();
  for (int64_t i = 0; i < host.numel(); ++i) {
    TORCH_CHECK(i == 0 || id[i - 1] <= id[i], caller,
                ": expected sorted segment_ids, got segment_ids[", i, "] = ", id[i], " after ",
                id[i - 1]);
    TORCH_CHECK(id[i] >= 0, caller,
                ": expected segment_ids that are not negative, got segment_ids[", i, "] = ", id[i]);
  }
  const int64_t* past = std::lower_bound(id, id + host.numel(), count);
  TORCH_CHECK(past == id + host.numel(), caller,
              ": expected segment_ids below the number of segments, ", count, ", got segment_ids[",
              past - id, "] = ", *past);
}

}  // namespace torch_ext::ops
