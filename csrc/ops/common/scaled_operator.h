// Registration glue for an operator with alpha, beta and out=.
//
// A schema argument is either a number or a tensor, so the public operator has an overload for each
// combination. All of them forward to one private operator, `_name` or `_name_out`, which alone has
// kernels. `Op` is that one, as in arguments.h, and also has first() (the leading tensor),
// check(the type of out) and check_memory(out).
#pragma once

#include <ATen/ops/empty.h>

#include "ops/common/arguments.h"

namespace torch_ext::ops {

inline constexpr std::array kLazyBits{c10::DispatchKey::Negative, c10::DispatchKey::Conjugate};

// For an operator that only forwards to another.
inline void pass_lazy_bits_on(torch::Library& library, const std::string& op) {
  for (const auto key : kLazyBits) {
    library.impl(op.c_str(), torch::dispatch(key, torch::CppFunction::makeFallthrough()));
  }
}

template <class Op, class Pack = decltype(Arguments<Op>::pack)>
struct ScaledOperator;

template <class Op, class... Flat>
struct ScaledOperator<Op, Op(Flat...)> {
  // It never sees an empty `out`.
  using Compute = void (*)(const Op&, const Tensor& out);
  // Tried first where no `out` is given. It checks the arguments itself, and may give nothing.
  using Make = Tensor (*)(const Op&);

  static std::string name(const char* suffix) { return c10::str(Op::kName, suffix); }

  // A sibling of the operator, which takes the same arguments.
  template <class Result>
  static auto handle(const char* suffix) {
    return find_operator(name(suffix)).template typed<Result(Flat...)>();
  }

  static void call_out(Flat... flat, const Tensor& out) {
    static const auto op =
        find_operator(name("_out")).template typed<void(Flat..., const Tensor&)>();
    op.call(flat..., out);
  }

  static void call_public_out(Flat... flat, const Tensor& out) {
    TORCH_CHECK(!tracks_gradient(flat..., out), kPublicName,
                ": out= does not support automatic differentiation, but an argument requires "
                "grad; leave out= away, or call under torch.no_grad()");
    call_out(flat..., out);
  }

  // Defines the private operators from their common arguments.
  static void define(torch::Library& library, const std::string& arguments) {
    define_operator(library, c10::str(name(""), "(", arguments, ") -> Tensor"));
    // Before PyTorch 2.13, a mutating operator compiles only if it returns nothing.
    define_operator(library, c10::str(name("_out"), "(", arguments, ", Tensor(a!) out) -> ()"));
    library.impl(name("_out").c_str(),
                 torch::dispatch(c10::DispatchKey::ADInplaceOrView, TORCH_FN(bump_version)));
    // The public overloads refuse gradients. Here that would be wrong: Inductor drops detach().
    library.impl(name("_out").c_str(), torch::dispatch(c10::DispatchKey::Autograd,
                                                       torch::CppFunction::makeFallthrough()));
    implement<nullptr>(library, c10::DispatchKey::Meta);
    // For Python, since Dynamo refuses a keyword `out` that is not contiguous.
    library.def(c10::str(name("_into"), "(", arguments, ", Tensor(a!) out) -> ()").c_str(),
                TORCH_FN(call_public_out), {at::Tag::pt2_compliant_tag});
    pass_lazy_bits_on(library, name("_into"));
    // PyTorch's handling of these bits aborts on an operator that mutates and returns nothing.
    for (const auto key : kLazyBits) {
      library.impl(name("_out").c_str(), torch::dispatch(key, TORCH_FN(resolve_lazy_bits)));
    }
  }

  template <Compute kCompute, Make kMake = nullptr>
  static void implement(torch::Library& library, c10::DispatchKey backend) {
    library.impl(name("").c_str(),
                 torch::dispatch(backend, TORCH_FN((allocating<kCompute, kMake>))));
    library.impl(name("_out").c_str(), torch::dispatch(backend, TORCH_FN(into_out<kCompute>)));
  }

  // Checks the arguments too.
  static Tensor allocate_result(const Op& args) {
    const ResultSpec result = args.check();
    const Tensor& first = args.first().tensor;
    if (first.is_meta()) return at::empty_symint(result.shape, first.options().dtype(result.dtype));
    // Straight to the backend, which costs the host less.
    const c10::DispatchKeySet backend(first.options().computeDispatchKey());
    return at::_ops::empty_memory_format::redispatch(backend, result.shape, result.dtype, {},
                                                     first.device(), {}, {});
  }

 private:
  // Without the underscore.
  static constexpr const char* kPublicName = Op::kName + 1;

  template <Compute kCompute, Make kMake>
  static Tensor allocating(Flat... flat) {
    const Op args = Arguments<Op>::pack(flat...);
    if constexpr (kMake != nullptr) {
      if (Tensor made = kMake(args); made.defined()) return made;
    }
    Tensor out = allocate_result(args);
    if constexpr (kCompute != nullptr) {
      if (out.numel() > 0) kCompute(args, out);
    }
    return out;
  }

  template <Compute kCompute>
  static void into_out(Flat... flat, const Tensor& out) {
    const Op args = Arguments<Op>::pack(flat...);
    check_out(kPublicName, out, args.check(out.scalar_type()), args.first());
    if constexpr (kCompute != nullptr) {
      args.check_memory(out);
      if (out.numel() > 0) kCompute(args, out);
    }
  }

  static void resolve_lazy_bits(Flat... flat, const Tensor& out) {
    TORCH_CHECK(!out.is_neg(), kPublicName, ": expected out to hold its values as they are, got a ",
                "lazily negated view; pass out.resolve_neg() and copy the result back");
    const auto resolved = []<class Argument>(const Argument& argument) -> Argument {
      if constexpr (std::is_same_v<Argument, Tensor>) return argument.resolve_neg();
      if constexpr (std::is_same_v<Argument, OptionalTensor>) {
        if (given(argument)) return argument->resolve_neg();
      }
      return argument;
    };
    // A conjugate is complex, which the operator's own check refuses.
    [&](const auto&... inputs) {
      const c10::impl::ExcludeDispatchKeyGuard below(
          c10::DispatchKeySet{kLazyBits[0], kLazyBits[1]});
      call_out(inputs..., out);
    }(resolved(flat)...);
  }

  static void bump_version(Flat... flat, const Tensor& out) {
    // First, so that an inference tensor is refused before it is written.
    out.unsafeGetTensorImpl()->bump_version();
    const at::AutoDispatchBelowADInplaceOrView below;
    call_out(flat..., out);
  }
};

inline Factor to_factor(const Tensor& tensor) { return {tensor}; }

inline Factor to_factor(const at::Scalar& number) { return {std::nullopt, number.toDouble()}; }

// Defines the eight public overloads. Overload<Alpha, Beta> has `call` and `call_out`.
template <template <class, class> class Overload>
void define_public_overloads(torch::Library& library, const char* name, const char* positional,
                             const char* keywords) {
  const auto define = [&]<class Kernels>(Kernels, const std::string& overload,
                                         const char* factors) {
    const auto schema = [&](const std::string& suffix, const char* ending) {
      return c10::str(name, suffix.empty() ? "" : ".", suffix, "(", positional, ", *, ", factors,
                      ", ", keywords, ending);
    };
    const std::vector tags{at::Tag::pt2_compliant_tag};
    library.def(torch::schema(schema(overload, ") -> Tensor").c_str()), TORCH_FN(Kernels::call),
                tags);
    const std::string with_out = overload.empty() ? "out" : overload + "_out";
    library.def(torch::schema(schema(with_out, ", Tensor(a!) out) -> Tensor(a!)").c_str()),
                TORCH_FN(Kernels::call_out), tags);
    pass_lazy_bits_on(library, c10::str(name, ".", with_out));
  };
  using at::Scalar;
  define(Overload<Tensor, Tensor>{}, "tensor_scalars", "Tensor alpha, Tensor beta");
  define(Overload<Tensor, Scalar>{}, "tensor_alpha", "Tensor alpha, Scalar beta=1");
  define(Overload<Scalar, Tensor>{}, "tensor_beta", "Scalar alpha=1, Tensor beta");
  define(Overload<Scalar, Scalar>{}, "", "Scalar alpha=1, Scalar beta=1");
}

}  // namespace torch_ext::ops
