// An operator as a struct, so that its arguments are listed once beside its schema. It has kName,
// and fields(self), which ties its members in the schema's order. If one kernel serves every
// device, that is its run().
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "ops/common/activation.h"
#include "ops/common/autograd.h"
#include "ops/common/device.h"

namespace torch_ext::ops {

inline c10::OperatorHandle find_operator(const std::string& name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(("torch_ext::" + name).c_str(), "");
}

// A member that the schema has as "Tensor?", and that is undefined for None.
struct TensorOrNone : Tensor {
  TensorOrNone(Tensor tensor = {}) : Tensor(std::move(tensor)) {}
  TensorOrNone(const OptionalTensor& tensor) : Tensor(tensor.value_or(Tensor())) {}
};

template <class T>
concept AnyTensor = std::is_base_of_v<Tensor, T> || std::is_same_v<T, OptionalTensor>;

// How the dispatcher passes a member.
template <class T>
struct Field {
  using Flat = std::conditional_t<AnyTensor<T> || std::is_same_v<T, OptionalScalar>, const T&, T>;

  static const T& parse(const char* /*op*/, const T& flat) { return flat; }
  static const T& flatten(const T& member) { return member; }
};

template <>
struct Field<TensorOrNone> {
  using Flat = const OptionalTensor&;

  static TensorOrNone parse(const char* /*op*/, Flat flat) { return flat; }
  static OptionalTensor flatten(const Tensor& member) { return as_optional(member); }
};

template <>
struct Field<variable_list> {
  using Flat = at::TensorList;

  static variable_list parse(const char* /*op*/, Flat flat) { return flat.vec(); }
  static Flat flatten(const variable_list& member) { return member; }
};

template <>
struct Field<Activation> {
  using Flat = std::string_view;

  static Activation parse(const char* op, Flat name) { return parse_activation_of(op, name); }
  static Flat flatten(Activation activation) { return name_of(activation).value_or(""); }
};

template <class Op, class Member>
struct FieldOf : Field<Member> {};

// A product's activation may be None. Its kCaller is the public operator, which an error names.
template <class Op>
requires requires { Op::kCaller; }
struct FieldOf<Op, Activation> {
  using Flat = ActivationName;

  static Activation parse(const char* /*op*/, Flat name) {
    return parse_activation(name, Op::kCaller);
  }
  static Flat flatten(Activation activation) { return name_of(activation); }
};

// Only for their types: an operator gives what its run() does, or else a tensor.
Tensor result_of(...);
auto result_of(const auto* args) -> decltype(args->run());

template <class Op, class Fields = decltype(Op::fields(std::declval<Op&>()))>
struct Arguments;

// NOLINTBEGIN(performance-unnecessary-value-param): as the dispatcher passes them.
template <class Op, class... Member>
struct Arguments<Op, std::tuple<Member&...>> {
  static Op pack(typename FieldOf<Op, Member>::Flat... flat) {
    Op args{};
    Op::fields(args) = std::forward_as_tuple(FieldOf<Op, Member>::parse(Op::kName, flat)...);
    return args;
  }

  template <auto kKernel>
  static auto run_packed(typename FieldOf<Op, Member>::Flat... flat) {
    return kKernel(pack(flat...));
  }

  static const auto& handle() {
    using Result = decltype(result_of(std::declval<const Op*>()));
    static const auto op =
        find_operator(Op::kName).template typed<Result(typename FieldOf<Op, Member>::Flat...)>();
    return op;
  }
};
// NOLINTEND(performance-unnecessary-value-param)

// Calls function(the arguments as the dispatcher passes them, rest...).
template <class Op, class Function, class... Rest>
auto call_flat(const Op& args, Function function, const Rest&... rest) {
  const auto flattened = [&]<class... Member>(const Member&... members) {
    return function(FieldOf<Op, Member>::flatten(members)..., rest...);
  };
  return std::apply(flattened, Op::fields(args));
}

template <class Op>
torch::jit::Stack boxed(const Op& args) {
  return call_flat(args, [](const auto&... flat) { return torch::jit::Stack{flat...}; });
}

// Through the dispatcher: the operator itself, or another that takes the same arguments.
template <class Op, class Handle = decltype(Arguments<Op>::handle())>
auto call(const Op& args, const Handle& op = Arguments<Op>::handle()) {
  return call_flat(args, [&](const auto&... flat) { return op.call(flat...); });
}

template <class Op>
auto call_below_autograd(const Op& args) {
  const at::AutoDispatchBelowADInplaceOrView below;
  return call(args);
}

// Our C++ autograd has no forward mode, so a call with a tangent takes the differentiable formulas
// that the Python package registers for torch.func.
template <class Op, class Handle = decltype(Arguments<Op>::handle())>
auto call_with_tangents(const Op& args, const Handle& op = Arguments<Op>::handle()) {
  constexpr auto kFormulas = c10::DispatchKey::FuncTorchDynamicLayerFrontMode;
  TORCH_CHECK(op.hasKernelForDispatchKey(kFormulas), op.operator_name().name,
              ": forward-mode AD needs the Python package torch_ext to be imported");
  return call_flat(args, [&](const auto&... flat) {
    return op.redispatch(c10::DispatchKeySet(kFormulas), flat...);
  });
}

// Registers kKernel(args), for the operator or for another that takes the same arguments.
template <class Op, auto kKernel>
void implement_packed(torch::Library& library, c10::DispatchKey key,
                      const std::string& op = Op::kName) {
  library.impl(op.c_str(),
               torch::dispatch(key, TORCH_FN(Arguments<Op>::template run_packed<kKernel>)));
}

// For a kernel that is made of other operators, whoever called it.
struct KernelGuard {
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
  at::AutoDispatchBelowADInplaceOrView below;
};

template <class Op>
auto run_guarded(const Op& args) {
  const KernelGuard guard;
  return args.run();
}

inline void define_operator(torch::Library& library, const std::string& schema) {
  library.def(schema.c_str(), {at::Tag::pt2_compliant_tag, at::Tag::flexible_layout});
}

template <class Op>
void implement_on_every_device(torch::Library& library) {
  using enum c10::DispatchKey;
  for (const c10::DispatchKey key : {Meta, CPU, CUDA}) {
    if (key == CUDA && !kHasCuda) continue;
    implement_packed<Op, run_guarded<Op>>(library, key);
  }
}

// A private operator that only an autograd function calls. `signature` is the schema after the
// name.
template <class Op>
void define_step(torch::Library& library, const std::string& signature) {
  define_operator(library, Op::kName + signature);
  library.impl(Op::kName, torch::dispatch(c10::DispatchKey::Autograd,
                                          torch::autograd::autogradNotImplementedFallback()));
  implement_on_every_device<Op>(library);
}

// The members that are tensors, in their order.
template <class Op>
auto tie_tensors(Op& args) {
  const auto if_tensor = []<class Member>(Member& member) {
    if constexpr (AnyTensor<std::remove_const_t<Member>>) {
      return std::tie(member);
    } else {
      return std::tuple();
    }
  };
  return std::apply([&](auto&... members) { return std::tuple_cat(if_tensor(members)...); },
                    Op::fields(args));
}

template <class Op>
variable_list tensors_of(const Op& args) {
  return std::apply(
      [](const auto&... x) { return variable_list{OptionalTensor(x).value_or(Tensor())...}; },
      tie_tensors(args));
}

// With these in the place of its leading tensors, where they are defined.
template <class Op>
Op with_tensors(Op args, at::TensorList tensors) {
  const auto put = [&](auto& member) {
    if (tensors.empty()) return;
    if (tensors.front().defined()) member = tensors.front();
    tensors = tensors.slice(1);
  };
  std::apply([&](auto&... members) { (put(members), ...); }, tie_tensors(args));
  return args;
}

}  // namespace torch_ext::ops
