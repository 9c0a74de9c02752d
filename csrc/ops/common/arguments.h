// An operator as a struct, so that its arguments are listed once beside its schema. It has kName,
// fields(self), which ties its members in the schema's order, and run(), its kernel on every
// device.
#pragma once

#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include "ops/common/activation.h"
#include "ops/common/autograd.h"
#include "ops/common/device.h"
#include "ops/common/packed.h"

namespace torch_ext::ops {

template <class T>
concept AnyTensor = std::is_same_v<T, Tensor> || std::is_same_v<T, OptionalTensor>;

// How the dispatcher passes a member.
template <class T>
struct Field {
  using Flat = std::conditional_t<AnyTensor<T>, const T&, T>;

  static const T& parse(const char* /*op*/, const T& flat) { return flat; }
  static const T& flatten(const T& member) { return member; }
};

template <>
struct Field<Activation> {
  using Flat = std::string_view;

  static Activation parse(const char* op, Flat name) { return parse_activation_of(op, name); }
  static Flat flatten(Activation activation) { return name_of(activation).value_or(""); }
};

template <class Op, class Fields = decltype(Op::fields(std::declval<Op&>()))>
struct Arguments;

template <class Op, class... Member>
struct Arguments<Op, std::tuple<Member&...>> {
  using Result = decltype(std::declval<const Op&>().run());

  // NOLINTNEXTLINE(performance-unnecessary-value-param): as the dispatcher passes them.
  static Op pack(typename Field<Member>::Flat... flat) {
    Op args{};
    Op::fields(args) = std::forward_as_tuple(Field<Member>::parse(Op::kName, flat)...);
    return args;
  }

  static Result call(const Member&... members) {
    static const auto op =
        find_operator(Op::kName).template typed<Result(typename Field<Member>::Flat...)>();
    return op.call(Field<Member>::flatten(members)...);
  }
};

// Through the dispatcher.
template <class Op>
auto call(const Op& args) {
  return std::apply(Arguments<Op>::call, Op::fields(args));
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

// A private operator that only an autograd function calls.
inline void define_step(torch::Library& library, const std::string& schema) {
  define_operator(library, schema);
  library.impl(schema.substr(0, schema.find('(')).c_str(),
               torch::dispatch(c10::DispatchKey::Autograd,
                               torch::autograd::autogradNotImplementedFallback()));
}

template <class Op>
void implement_on_every_device(torch::Library& library) {
  using enum c10::DispatchKey;
  for (const c10::DispatchKey key : {Meta, CPU, CUDA}) {
    if (key == CUDA && !kHasCuda) continue;
    implement_packed<Arguments<Op>::pack, run_guarded<Op>>(library, Op::kName, key);
  }
}

// `signature` is the schema after the name.
template <class Op>
void define_step(torch::Library& library, const std::string& signature) {
  define_step(library, Op::kName + signature);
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
