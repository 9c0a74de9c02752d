// Autograd for the reductions: what each saves, and which gradient it calls.
#include "ops/common/autograd.h"

#include <ATen/ops/arange.h>
#include <torch/library.h>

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

using Gradient = Tensor (*)(const Tensor& grad, const Saved& saved, c10::SymIntArrayRef shape,
                            at::ScalarType dtype);

// An operator with one differentiable input. call(saved) runs it, and may still fill in `saved`.
template <Gradient kGradient>
struct UnaryFunction : torch::autograd::Function<UnaryFunction<kGradient>> {
  static constexpr bool is_traceable = true;

  template <class Call>
  static Tensor run(const Tensor& input, bool differentiable, const Call& call) {
    if (differentiable && tracks_gradient(input))
      return UnaryFunction::apply(input, std::function<Tensor(Saved&)>(call));
    const at::AutoDispatchBelowADInplaceOrView below;
    Saved unused;
    return call(unused);
  }

  static Tensor forward(AutogradContext* context, const Tensor& input,
                        const std::function<Tensor(Saved&)>& call) {
    const at::AutoDispatchBelowADInplaceOrView below;
    Saved saved;
    Tensor result = call(saved);
    saved.save(context, input);
    return result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const SavedInputs inputs(context);
    return {kGradient(grads[0], Saved::load(context), inputs.shape(0), inputs.dtype(0)), Tensor()};
  }
};

Tensor whole_gradient(const Tensor& grad, const Saved& saved, c10::SymIntArrayRef shape,
                      at::ScalarType dtype) {
  const c10::SymInt count = c10::multiply_integers(shape);
  if (saved.op == "sum") return expand_gradient_to(grad.to(dtype), shape);
  if (saved.op == "mean") return grad.to(at::kDouble).div(count).to(dtype).expand_symint(shape);
  const Tensor one_segment = at::arange(2, grad.options().dtype(at::kLong)).mul(count);
  return kSegmentGradient(grad.unsqueeze(0), saved.kept.flatten(), saved.op, one_segment, {}, 0,
                          saved.initial)
      .view_symint(shape);
}

Tensor reduce_whole(const Tensor& x, std::string_view op, const OptionalScalar& initial,
                    OptionalDtype out_dtype) {
  if (has_tangent(x)) return kReduce.with_tangents(x, op, initial, out_dtype);
  return UnaryFunction<whole_gradient>::run(x, !is_arg(parse_op("reduce", op)), [&](Saved& saved) {
    saved = {is_linear(op) ? Tensor() : x, {}, std::string(op), initial};
    return kReduce(x, op, initial, out_dtype);
  });
}

Tensor segment_gradient(const Tensor& grad, const Saved& saved, c10::SymIntArrayRef shape,
                        at::ScalarType dtype) {
  const auto& [offsets, ends, dim] = saved.segments;
  if (is_linear(saved.op))
    return kSegmentExpand(grad, offsets, ends, shape[dim], dim, saved.op == "mean", dtype);
  return kSegmentGradient(grad, saved.kept, saved.op, offsets, ends, dim, saved.initial);
}

Tensor segment_reduce(const Tensor& x, std::string_view op, const Tensor& offsets,
                      const OptionalTensor& ends, int64_t dim, const OptionalScalar& initial,
                      const OptionalScalar& empty_value, OptionalDtype out_dtype, bool validate) {
  if (has_tangent(x)) {
    return kSegmentReduce.with_tangents(x, op, offsets, ends, dim, initial, empty_value, out_dtype,
                                        validate);
  }
  return UnaryFunction<segment_gradient>::run(
      x, !is_arg(parse_op("segment_reduce", op)), [&](Saved& saved) {
        saved = {is_linear(op) ? Tensor() : x, {offsets, ends, dim}, std::string(op), initial};
        return kSegmentReduce(x, op, offsets, ends, dim, initial, empty_value, out_dtype, validate);
      });
}

// The ids are saved in place of the offsets, which a sum does without.
Tensor sparse_gradient(const Tensor& grad, const Saved& saved, c10::SymIntArrayRef shape,
                       at::ScalarType dtype) {
  const auto& [ids, ends, dim] = saved.segments;
  if (saved.op == "sum") return grad.index_select(dim, ids).to(dtype);
  Saved by_offsets = saved;
  by_offsets.segments.offsets =
      kSegmentOffsets(ids, false, grad.sym_size(dim), shape[dim], false, "segment_reduce");
  return segment_gradient(grad, by_offsets, shape, dtype);
}

Tensor sparse_reduce(const Tensor& x, std::string_view op, const Tensor& ids, c10::SymInt count,
                     int64_t dim, const OptionalScalar& initial, const OptionalScalar& empty_value,
                     OptionalDtype out_dtype, bool validate) {
  if (has_tangent(x)) {
    return kSparseReduce.with_tangents(x, op, ids, std::move(count), dim, initial, empty_value,
                                       out_dtype, validate);
  }
  const bool learns = !is_arg(parse_op("segment_reduce", op)) && tracks_gradient(x);
  return UnaryFunction<sparse_gradient>::run(x, learns, [&](Saved& saved) {
    // A copy, since the caller may refill its ids before the backward pass.
    if (learns)
      saved = {is_linear(op) ? Tensor() : x, {ids.clone(), {}, dim}, std::string(op), initial};
    return kSparseReduce(x, op, ids, std::move(count), dim, initial, empty_value, out_dtype,
                         validate);
  });
}

Tensor expand_gradient(const Tensor& grad, const Saved& saved, c10::SymIntArrayRef /*shape*/,
                       at::ScalarType dtype) {
  const auto& [offsets, ends, dim] = saved.segments;
  return kSegmentReduce(grad, saved.op, offsets, ends, dim, {}, 0, dtype, false);
}

Tensor segment_expand(const Tensor& y, const Tensor& offsets, const OptionalTensor& ends,
                      c10::SymInt size, int64_t dim, bool mean, OptionalDtype out_dtype) {
  if (has_tangent(y))
    return kSegmentExpand.with_tangents(y, offsets, ends, std::move(size), dim, mean, out_dtype);
  return UnaryFunction<expand_gradient>::run(y, true, [&](Saved& saved) {
    saved = {{}, {offsets, ends, dim}, mean ? "mean" : "sum", {}};
    return kSegmentExpand(y, offsets, ends, std::move(size), dim, mean, out_dtype);
  });
}

Tensor segment_softmax(const Tensor& x, const Tensor& offsets, int64_t dim) {
  if (has_tangent(x)) return kSegmentSoftmax.with_tangents(x, offsets, dim);
  return UnaryFunction<segment_gradient>::run(x, true, [&](Saved& saved) {
    saved = {kSegmentSoftmax(x, offsets, dim), {offsets, {}, dim}, "softmax", {}};
    return saved.kept;
  });
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ext, Autograd, library) {
  library.impl(kReduce.name(), TORCH_FN(reduce_whole));
  library.impl(kSegmentReduce.name(), TORCH_FN(segment_reduce));
  library.impl(kSparseReduce.name(), TORCH_FN(sparse_reduce));
  library.impl(kSegmentExpand.name(), TORCH_FN(segment_expand));
  library.impl(kSegmentSoftmax.name(), TORCH_FN(segment_softmax));
}

}  // namespace torch_ext::ops
