// Schemas, checks and autocast of moe and of its private operators.
#include "ops/common/layer_checks.h"
#include "ops/moe/moe.h"

namespace torch_ext::ops {
namespace {

void check_up(const char* op, Named input, const Tensor& up) {
  check_operands(op, input, {"up", up});
  TORCH_CHECK(up.dim() == 3 && expect_equal(up.sym_size(1) % 2, 0), op,
              ": expected up of shape [experts, 2 * inner, hidden], got ", up.sym_sizes());
  TORCH_CHECK(input.tensor.dim() > 0 && expect_equal(input.tensor.sym_size(-1), up.sym_size(2)), op,
              ": expected input of shape [..., ", up.sym_size(2), "] for up of shape ",
              up.sym_sizes(), ", got ", input.tensor.sym_sizes());
}

void check_expert_bias(const char* op, const char* name, const OptionalTensor& bias, Named weight) {
  if (given(bias)) check_bias(op, {name, *bias}, weight.tensor.sym_sizes().slice(0, 2), weight);
}

// `by_token` has at least one dimension.
void check_slots(const char* op, Named by_token, const Tensor& ids, const Tensor& weights) {
  check_same_device(op, {"expert_ids", ids}, by_token);
  TORCH_CHECK(is_index(ids.scalar_type()), op, ": expected expert_ids to be int32 or int64, got ",
              dtype_name(ids.scalar_type()));
  const int64_t rank = by_token.tensor.dim();
  const c10::SymIntArrayRef shape = by_token.tensor.sym_sizes();
  TORCH_CHECK(ids.dim() == rank &&
                  expect_same_shape(ids.sym_sizes().slice(0, rank - 1), shape.slice(0, rank - 1)),
              op, ": expected expert_ids of shape [..., k] beside ", by_token.name, " of shape ",
              shape, ", got ", ids.sym_sizes());
  check_same_device(op, {"expert_weights", weights}, by_token);
  check_floating(op, "expert_weights", weights.scalar_type());
  const at::ScalarType dtype = by_token.tensor.scalar_type();
  TORCH_CHECK(weights.scalar_type() != at::kDouble || dtype == at::kDouble, op,
              ": expected expert_weights to be float16, bfloat16 or float32 beside ", by_token.name,
              " of ", dtype_name(dtype), ", got torch.float64");
  check_shape(op, {"expert_weights", weights}, ids.sym_sizes());
}

void check_routing(const char* op, at::TensorList routing, Named weight, const c10::SymInt& slots) {
  TORCH_CHECK(routing.size() == 4, op, ": expected routing of 4 tensors, got ", routing.size());
  for (size_t i = 0; i < routing.size(); ++i) {
    check_same_device(op, {"routing", routing[i]}, weight);
    TORCH_CHECK(routing[i].scalar_type() == at::kInt, op, ": expected routing to be int32, got ",
                dtype_name(routing[i].scalar_type()));
    check_shape(op, {"routing", routing[i]}, {i == 0 ? weight.tensor.sym_size(0) + 1 : slots});
  }
}

void check_gradient_dtype(const char* op, const char* name, OptionalDtype dtype,
                          const Tensor& operand) {
  if (dtype) check_operand_or_float(op, name, *dtype, operand);
}

}  // namespace

void Moe::check() const {
  const Named first{"input", input};
  check_up(kName, first, up);
  if (precision == Precision::Fp8) check_quantizable(kName, first);
  check_operands(kName, first, {"down", down});
  const c10::SymDimVector shape{up.sym_size(0), up.sym_size(2), up.sym_size(1) / 2};
  TORCH_CHECK(expect_same_shape(down.sym_sizes(), shape), "moe: expected down of shape ",
              c10::SymIntArrayRef(shape), " for up of shape ", up.sym_sizes(), ", got ",
              down.sym_sizes());
  check_slots(kName, first, expert_ids, expert_weights);
  check_expert_bias(kName, "up_bias", up_bias, {"up", up});
  check_expert_bias(kName, "down_bias", down_bias, {"down", down});
  check_gating(kName, gating, true);
}

void MoeDownBackward::check() const {
  check_operands(kName, {"grad", grad}, {"down", down});
  check_operands(kName, {"grad", grad}, {"pre_activations", pre_activations});
  TORCH_CHECK(
      down.dim() == 3 && grad.dim() > 0 && expect_equal(grad.sym_size(-1), down.sym_size(1)), kName,
      ": expected grad of shape [..., hidden] and down of shape [experts, hidden, inner], got ",
      grad.sym_sizes(), " and ", down.sym_sizes());
  check_slots(kName, {"grad", grad}, expert_ids, expert_weights);
  const c10::SymInt slots = expert_ids.sym_numel();
  check_shape(kName, {"pre_activations", pre_activations}, {slots, down.sym_size(2) * 2});
  check_expert_bias(kName, "down_bias", down_bias, {"down", down});
  check_routing(kName, routing, {"down", down}, slots);
  check_gating(kName, gating, true);
  check_gradient_dtype(kName, "down_dtype", down_dtype, down);
  check_gradient_dtype(kName, "bias_dtype", bias_dtype, down);
}

void MoeUpBackward::check() const {
  check_up(kName, {"input", input}, up);
  check_operands(kName, {"input", input}, {"grad", grad});
  TORCH_CHECK(grad.dim() == 2 && expect_equal(grad.sym_size(1), up.sym_size(1)), kName,
              ": expected grad of shape [slots, ", up.sym_size(1), "], got ", grad.sym_sizes());
  check_routing(kName, routing, {"up", up}, grad.sym_size(0));
  check_gradient_dtype(kName, "input_dtype", input_dtype, up);
  check_gradient_dtype(kName, "up_dtype", up_dtype, up);
  check_gradient_dtype(kName, "bias_dtype", bias_dtype, up);
}

// expert_weights stay as they are, since the sum reads them in fp32.
Moe Moe::autocast() {
  for (OptionalTensor* bias : {&up_bias, &down_bias}) autocast_addend(*bias, input.device().type());
  Moe to = *this;
  autocast_pair(input, to.input);
  autocast_pair(up, to.up);
  autocast_pair(down, to.down);
  return to;
}

std::string moe_keywords() {
  return c10::str(
      "str activation='silu', Tensor? up_bias=None, Tensor? down_bias=None, str? precision=None, ",
      kGatingOptions, ", bool interleaved=False");
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  const std::string positional = kMoePositional, keywords = moe_keywords();
  const std::string gate_options = c10::str(kGatingOptions, ", bool interleaved=False");
  BlockOperator<Moe>::define(library, positional, keywords);
  define_step<MoeForward>(library, "(" + positional + ", " + keywords +
                                       ") -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)");
  define_step<MoeDownBackward>(
      library,
      "(Tensor grad, Tensor pre_activations, Tensor expert_ids, Tensor expert_weights, "
      "Tensor down, Tensor? down_bias, Tensor[] routing, str activation, "
      "bool wants_pre_activations, bool wants_weights, ScalarType? down_dtype, "
      "ScalarType? bias_dtype, bool by_columns, " +
          gate_options + ") -> (Tensor, Tensor, Tensor, Tensor)");
  define_step<MoeUpBackward>(
      library,
      "(Tensor grad, Tensor input, Tensor up, Tensor[] routing, ScalarType? input_dtype, "
      "ScalarType? up_dtype, ScalarType? bias_dtype, bool by_columns) -> (Tensor, Tensor, Tensor)");
}

}  // namespace torch_ext::ops
