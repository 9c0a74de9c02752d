// Schemas and autocast of moe, and the calls of its operators through the dispatcher.
#include "ops/moe/moe.h"

namespace torch_ext::ops {
namespace {

// The operator whose arguments `pack` takes.
template <class Result, class Args, class... Flat>
auto operator_packed_by(const char* name, Args (* /*pack*/)(Flat...)) {
  return find_operator(name).typed<Result(Flat...)>();
}

template <class Operator>
auto call_moe(const Operator& op, const MoeArgs& args) {
  return op.call(args.input, args.expert_ids, args.expert_weights, args.up, args.down,
                 *name_of(args.activation), args.up_bias, args.down_bias,
                 precision_name(args.in_fp8));
}

}  // namespace

Tensor Moe::call(const Args& args) {
  static const auto op = operator_packed_by<Tensor>(kName, pack);
  return call_moe(op, args);
}

MoeForwardResults run_moe_forward(const MoeArgs& args) {
  static const auto op = operator_packed_by<MoeForwardResults>("_moe_forward", Moe::pack);
  return call_moe(op, args);
}

Routing run_moe_route(const Tensor& expert_ids, const c10::SymInt& experts) {
  static const auto op =
      find_operator("_moe_route").typed<std::vector<Tensor>(const Tensor&, c10::SymInt)>();
  return routing_of(op.call(expert_ids, experts));
}

MoeDownBackward::Results MoeDownBackward::call() const {
  static const auto op = operator_packed_by<Results>(kName, pack);
  return op.call(grad, pre_activations, expert_ids, expert_weights, down, down_bias, routing,
                 *name_of(activation), wants_pre_activations, wants_weights, down_dtype, bias_dtype,
                 by_columns);
}

MoeUpBackward::Results MoeUpBackward::call() const {
  static const auto op = operator_packed_by<Results>(kName, pack);
  return op.call(grad, input, up, routing, input_dtype, up_dtype, bias_dtype, by_columns);
}

// expert_weights stay as they are, since the sum reads them in fp32.
MoeArgs Moe::autocast(Args& args) {
  for (OptionalTensor* bias : {&args.up_bias, &args.down_bias}) {
    autocast_addend(*bias, args.input.device().type());
  }
  Args differentiated = args;
  autocast_pair(args.input, differentiated.input);
  autocast_pair(args.up, differentiated.up);
  autocast_pair(args.down, differentiated.down);
  return differentiated;
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  BlockOperator<Moe>::define(
      library,
      "moe(Tensor input, Tensor expert_ids, Tensor expert_weights, Tensor up, Tensor down, *, "
      "str activation='silu', Tensor? up_bias=None, Tensor? down_bias=None, "
      "str? precision=None) -> Tensor",
      {"_moe_forward(Tensor input, Tensor expert_ids, Tensor expert_weights, Tensor up, "
       "Tensor down, str activation, Tensor? up_bias, Tensor? down_bias, "
       "str? precision=None) -> "
       "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
       "_moe_route(Tensor expert_ids, SymInt experts) -> Tensor[]",
       "_moe_down_backward(Tensor grad, Tensor pre_activations, Tensor expert_ids, "
       "Tensor expert_weights, Tensor down, Tensor? down_bias, Tensor[] routing, str activation, "
       "bool wants_pre_activations, bool wants_weights, ScalarType? down_dtype, "
       "ScalarType? bias_dtype, bool by_columns) -> (Tensor, Tensor, Tensor, Tensor)",
       "_moe_up_backward(Tensor grad, Tensor input, Tensor up, Tensor[] routing, "
       "ScalarType? input_dtype, ScalarType? up_dtype, ScalarType? bias_dtype, bool by_columns) -> "
       "(Tensor, Tensor, Tensor)"});
  static constexpr MoeKernels kComposed{};
  implement_moe(library, c10::DispatchKey::CPU, &kComposed);
  implement_moe(library, c10::DispatchKey::Meta, nullptr);
}

}  // namespace torch_ext::ops
