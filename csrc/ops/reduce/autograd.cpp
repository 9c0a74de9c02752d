// Autograd for the reductions: what each saves, and which gradient it calls.
#include "ops/common/autograd.h"

#include <ATen/ops/arange.h>

#include "ops/reduce/operators.h"

namespace torch_ext::ops {
namespace {

struct SegmentsAlong {
  Tensor offsets;
  OptionalTensor ends;
  int64_t dim;
};

// What the backward pass of any of these operators needs. `kept` may be undefined.
struct Saved {
  Tensor kept;
  SegmentsAlong segments;
  std::string op;
  OptionalScalar initial;

  void save(AutogradContext* context, const Tensor& input) const {
    SavedInputs::save(context, {input});
    context->save_for_backward({kept, segments.offsets, segments.ends.value_or(Tensor())});
    auto& data = context->saved_data;
    data["dim"] = c10::maybe_wrap_dim(segments.dim, input.dim());
    data["op"] = op;
    if (initial) data["initial"] = initial->toDouble();
  }

  static Saved load(AutogradContext* context) {
    const variable_list tensors = context->get_saved_variables();
    auto& data = context->saved_data;
    return {tensors[0],
            {tensors[1], as_optional(tensors[2]), data["dim"].toInt()},
            data["op"].toStringRef(),
            data.count("initial") != 0 ? OptionalScalar(data["initial"].toScalar()) : std::nullopt};
  }
};

Saved saved_for(const WholeReduce& args, const Tensor& /*result*/) {
  return {is_linear(args.op) ? Tensor() : args.x, {}, std::string(args.op), args.initial};
}

Tensor whole_gradient(const Tensor& grad, const Saved& saved, c10::SymIntArrayRef shape,
                      at::ScalarType dtype) {
  const c10::SymInt count = c10::multiply_integers(shape);
  if (saved.op == "sum") return expand_gradient_to(grad.to(dtype), shape);
  if (saved.op == "mean") return grad.to(at::kDouble).div(count).to(dtype).expand_symint(shape);
  const Tensor one_segment = at::arange(2, grad.options().dtype(at::kLong)).mul(count);
  return call(SegmentGradient{grad.unsqueeze(0),
                              saved.kept.flatten(),
                              saved.op,
                              one_segment,
                              {},
                              0,
                              saved.initial})
      .view_symint(shape);
}

Saved saved_for(const SegmentReduce& args, const Tensor& /*result*/) {
  const SegmentsAlong segments{args.offsets, args.ends, args.dim};
  return {is_linear(args.op) ? Tensor() : args.x, segments, std::string(args.op), args.initial};
}

Saved saved_for(const SegmentSoftmax& args, const Tensor& result) {
  return {result, {args.offsets, {}, args.dim}, "softmax"};
}

Tensor segment_gradient(const Tensor& grad, const Saved& saved, c10::SymIntArrayRef shape,
                        at::ScalarType dtype) {
  const auto& [offsets, ends, dim] = saved.segments;
  if (is_linear(saved.op))
    return call(SegmentExpand{grad, offsets, ends, shape[dim], dim, saved.op == "mean", dtype});
  return call(SegmentGradient{grad, saved.kept, saved.op, offsets, ends, dim, saved.initial});
}

// The ids are saved in place of the offsets, which a sum does without.
Saved saved_for(const SparseReduce& args, const Tensor& /*result*/) {
  // A copy, since the caller may refill its ids before the backward pass.
  const SegmentsAlong ids{args.ids.clone(), {}, args.dim};
  return {is_linear(args.op) ? Tensor() : args.x, ids, std::string(args.op), args.initial};
}

Tensor sparse_gradient(const Tensor& grad, const Saved& saved, c10::SymIntArrayRef shape,
                       at::ScalarType dtype) {
  const auto& [ids, ends, dim] = saved.segments;
  if (saved.op == "sum") return grad.index_select(dim, ids).to(dtype);
  Saved by_offsets = saved;
  by_offsets.segments.offsets =
      call(SegmentOffsets{ids, false, grad.sym_size(dim), shape[dim], false, "segment_reduce"});
  return segment_gradient(grad, by_offsets, shape, dtype);
}

Saved saved_for(const SegmentExpand& args, const Tensor& /*result*/) {
  return {{}, {args.offsets, args.ends, args.dim}, args.mean ? "mean" : "sum"};
}

Tensor expand_gradient(const Tensor& grad, const Saved& saved, c10::SymIntArrayRef /*shape*/,
                       at::ScalarType dtype) {
  const auto& [offsets, ends, dim] = saved.segments;
  return call(SegmentReduce{grad, saved.op, offsets, ends, dim, {}, 0, dtype});
}

// An operator whose first argument is its one differentiable input.
template <class Op, auto kGradient>
struct UnaryFunction : torch::autograd::Function<UnaryFunction<Op, kGradient>> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* context, const Tensor& input, const Op& args) {
    const at::AutoDispatchBelowADInplaceOrView below;
    Tensor result = call(args);
    saved_for(args, result).save(context, input);
    return result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const SavedInputs inputs(context);
    return {kGradient(grads[0], Saved::load(context), inputs.shape(0), inputs.dtype(0)), Tensor()};
  }

  static Tensor run(const Op& args) {
    const Tensor& input = std::get<0>(Op::fields(args));
    if (has_tangent(input)) return call_with_tangents(args);
    if constexpr (requires { args.op; }) {
      if (is_arg(args.op)) return call_below_autograd(args);
    }
    return tracks_gradient(input) ? UnaryFunction::apply(input, args) : call_below_autograd(args);
  }

  static void implement(torch::Library& library) {
    implement_packed<Op, run>(library, c10::DispatchKey::Autograd);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  UnaryFunction<WholeReduce, whole_gradient>::implement(library);
  UnaryFunction<SegmentReduce, segment_gradient>::implement(library);
  UnaryFunction<SegmentSoftmax, segment_gradient>::implement(library);
  UnaryFunction<SparseReduce, sparse_gradient>::implement(library);
  UnaryFunction<SegmentExpand, expand_gradient>::implement(library);
}

}  // namespace torch_ext::ops
