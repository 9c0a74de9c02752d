// Schemas, checks, formula and autograd of rotary.
#include "ops/rows/rotary.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/stack.h>

namespace torch_ext::ops {
namespace {

// Takes each pair (a, b) to (-b, a).
Tensor turned(const Tensor& x, bool interleaved) {
  const c10::SymInt half = x.sym_size(-1) / 2;
  if (!interleaved) return at::cat({-x.slice_symint(-1, half), x.slice_symint(-1, 0, half)}, -1);
  const auto every_other = [&](int64_t first) { return x.slice(-1, first, std::nullopt, 2); };
  return at::stack({-every_other(1), every_other(0)}, -1).reshape_symint(x.sym_sizes());
}

struct RotaryNode {
  enum Input : uint8_t { kInput, kCos, kSin };

  static Tensor forward(AutogradContext* context, const Rotary& args, const Rotary& /*to*/) {
    const bool tables_learn = args.cos.requires_grad() || args.sin.requires_grad();
    context->save_for_backward({tables_learn ? args.input : Tensor(), args.cos, args.sin});
    context->saved_data["interleaved"] = args.interleaved;
    context->saved_data["transposed"] = args.transposed;
    return call(args);
  }

  static variable_list backward(AutogradContext* context, const SavedInputs& inputs,
                                const Tensor& grad) {
    const variable_list saved = context->get_saved_variables();
    const bool interleaved = context->saved_data["interleaved"].toBool();
    const bool transposed = context->saved_data["transposed"].toBool();
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    variable_list grads(saved.size());
    if (inputs.needs_grad(kInput)) {
      const Rotary back{grad, saved[kCos], saved[kSin], interleaved, !transposed};
      grads[kInput] = grad.key_set().has(c10::DispatchKey::Batched) ? back.unfused() : call(back);
    }
    for (const Input table : {kCos, kSin}) {
      if (!inputs.needs_grad(table)) continue;
      const auto rotated = [&](const Tensor& x, bool turns) {
        const Tensor part = widened(x.narrow_symint(-1, 0, saved[table].sym_size(-1)));
        return table == kSin && turns ? turned(part, interleaved) : part;
      };
      const Tensor products = rotated(grad, transposed) * rotated(saved[kInput], !transposed);
      grads[table] = products.sum_to_size_symint(inputs.shape(table)).to(inputs.dtype(table));
    }
    return grads;
  }
};

Tensor rotary(const Tensor& input, const Tensor& cos, const Tensor& sin, bool interleaved) {
  return call(Rotary{input, cos, sin, interleaved});
}

}  // namespace

void Rotary::check() const {
  const char* op = "rotary";
  check_floating(op, "input", input.scalar_type());
  TORCH_CHECK(input.dim() > 0, "rotary: expected input of shape [..., channels], got []");
  TORCH_CHECK(cos.dim() > 0, "rotary: expected cos of shape [..., rotated channels], got []");
  c10::SymDimVector shape(input.sym_sizes());
  const c10::SymInt rotated = cos.sym_size(-1);
  TORCH_CHECK(
      expect_equal(rotated % 2, 0) && rotated.sym_le(shape.back()).expect_true(__FILE__, __LINE__),
      "rotary: expected cos to have an even number of channels, at most the input's ", shape.back(),
      ", got ", rotated);
  TORCH_CHECK(sin.dim() > 0 && expect_equal(sin.sym_size(-1), rotated),
              "rotary: expected sin to have the ", rotated, " channels of cos, got shape ",
              sin.sym_sizes());
  shape.back() = rotated;
  for (const Named table : {Named{"cos", cos}, {"sin", sin}}) {
    check_same_device(op, table, {"input", input});
    check_floating(op, table.name, table.tensor.scalar_type());
    check_broadcasts_to(op, table, shape);
  }
}

Tensor Rotary::unfused() const {
  const c10::SymInt rotated = cos.sym_size(-1);
  const Tensor x = widened(input.narrow_symint(-1, 0, rotated));
  const Tensor across = transposed ? -turned(x * sin, interleaved) : turned(x, interleaved) * sin;
  return at::cat({(x * cos + across).to(input.scalar_type()), input.slice_symint(-1, rotated)}, -1);
}

Tensor Rotary::run() const {
  check();
  // Attention's operands are transposed views, and stay so.
  Tensor result = at::empty_like(input);
  if (input.is_meta() || input.numel() == 0) return result;
  if (input.is_cpu()) {
    rotary_cpu(*this, result);
  } else if (!can(input.device(), Ability::Run)) {
    result.copy_(unfused());
  } else if constexpr (kHasCuda) {
    rotary_cuda(*this, result);
  }
  return result;
}

Tensor Rotary::differentiate(const Rotary& to) const {
  return OperatorFunction<RotaryNode>::record(*this, to);
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  // Not with a flexible layout, since the result's strides follow the input's.
  library.def(
      "_rotary(Tensor input, Tensor cos, Tensor sin, bool interleaved, bool transposed) -> Tensor",
      {at::Tag::pt2_compliant_tag});
  implement_with_formula<Rotary>(library);
  define_composite<rotary>(
      library, "rotary",
      "(Tensor input, Tensor cos, Tensor sin, *, bool interleaved=False) -> Tensor");
}

}  // namespace torch_ext::ops
