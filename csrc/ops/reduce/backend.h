// The reduction operators up to the point where a device takes over: check, allocate, describe.
#pragma once

#include "kernels/reduce/transforms.h"
#include "ops/common/buffers.h"
#include "ops/reduce/layout.h"
#include "ops/reduce/operators.h"

namespace torch_ext::ops {

// Contiguous tensors, as reduce::Transform names them; those it does not read are undefined.
struct TransformCall {
  reduce::TransformKind kind;
  reduce::Reduction reduction;
  Tensor x, w, y, out;
};

// A Backend has the static functions below, and kValidates. They get a result that is not empty,
// and contiguous tensors but for the x of a reduction. The meta device has only the checks.
struct MetaBackend {
  static constexpr bool kValidates = false;
  static void reduce_whole(const Tensor& /*x*/, const reduce::Reduction& /*reduction*/,
                           const Tensor& /*out*/) {}
  static void offsets_from_ids(const Tensor& /*ids*/, const Tensor& /*offsets*/) {}
  static void flatten_batches(const reduce::BatchedIndices& /*batches*/,
                              const Tensor& /*offsets*/) {}
  // Returns false if it would rather have offsets.
  static bool reduce_sparse(const Tensor& /*ids*/, const Tensor& /*x*/, int64_t /*dim*/,
                            const reduce::Reduction& /*reduction*/, const Tensor& /*out*/) {
    return true;
  }
  static void reduce(const SegmentLayout& /*layout*/, const Tensor& /*x*/,
                     const reduce::Reduction& /*reduction*/, const Tensor& /*out*/) {}
  static void transform(const SegmentLayout& /*layout*/, const TransformCall& /*call*/) {}
};

template <class Backend>
class ReductionOperators {
 public:
  static void implement(torch::Library& library, c10::DispatchKey key) {
    implement_packed<WholeReduce, reduce_whole>(library, key);
    implement_packed<SegmentOffsets, segment_offsets>(library, key);
    library.impl("_flat_offsets", torch::dispatch(key, TORCH_FN(flat_offsets)));
    implement_packed<SparseReduce, sparse_reduce>(library, key);
    implement_packed<SegmentReduce, segment_reduce>(library, key);
    implement_packed<SegmentExpand, segment_expand>(library, key);
    implement_packed<SegmentSoftmax, segment_softmax>(library, key);
    implement_packed<SegmentGradient, segment_gradient>(library, key);
  }

 private:
  using Kind = reduce::TransformKind;
  static constexpr bool kIsMeta = std::is_same_v<Backend, MetaBackend>;

  static void transform(const char* caller, const TransformCall& call, const Tensor& offsets,
                        const OptionalTensor& ends, int64_t dim) {
    if (Backend::kValidates) validate_offsets(caller, offsets, ends, call.out.size(dim));
    if (call.out.numel() > 0) Backend::transform({call.out, dim, offsets, ends}, call);
  }

  static Tensor reduce_whole(const WholeReduce& args) {
    const auto& [x, op, initial, out_dtype] = args;
    const auto [reduction, dtype] =
        check_reduction("reduce", x, op, initial, std::nullopt, out_dtype);
    Tensor out = at::empty({}, x.options().dtype(dtype));
    if (kIsMeta) return out;
    // Only an index depends on the order of the elements.
    Backend::reduce_whole(values_for(is_arg(op) ? x : x.permute(memory_order(x)), out), reduction,
                          out);
    return out;
  }

  static Tensor segment_offsets(const SegmentOffsets& args) {
    const auto& [indices, are_lengths, count, rows, validate, caller] = args;
    const std::string name(caller);
    check_indices(name.c_str(), {"indices", indices}, {"indices", indices});
    TORCH_SYM_CHECK(count.sym_ge(0), caller, ": expected num_segments of at least 0, got ", count);
    TORCH_CHECK(!are_lengths || expect_equal(indices.sym_size(0), count), caller,
                ": expected a length for each of the ", count, " segments, got ",
                indices.sym_size(0));
    Tensor offsets = at::empty_symint({count + 1}, indices.options().dtype(at::kLong));
    if (kIsMeta) return offsets;
    if (are_lengths) {
      if (validate || Backend::kValidates)
        validate_lengths(name.c_str(), indices, rows.expect_int());
      offsets_from_lengths(indices, offsets);
    } else {
      if (validate || Backend::kValidates) validate_ids(name.c_str(), indices, offsets.size(0) - 1);
      Backend::offsets_from_ids(indices.contiguous(), offsets);
    }
    return offsets;
  }

  static Tensor flat_offsets(const Tensor& indices, c10::SymInt rows, bool are_lengths,
                             bool cover_rows) {
    const char* caller = "_flat_offsets";
    TORCH_CHECK(indices.dim() == 2, caller, ": expected indices of 2 dimensions, got shape ",
                indices.sym_sizes());
    check_indices("segment_reduce", {are_lengths ? "lengths" : "offsets", indices.flatten()},
                  {"indices", indices});
    TORCH_CHECK(are_lengths || !cover_rows, caller,
                ": expected lengths with cover_rows, got offsets");
    const c10::SymInt count = indices.sym_size(1) - (are_lengths ? 0 : 1);
    TORCH_SYM_CHECK(count.sym_ge(0),
                    "segment_reduce: expected offsets with at least one entry, got shape ",
                    indices.sym_sizes());
    Tensor offsets = at::empty_symint({indices.sym_size(0) * (count + (cover_rows ? 0 : 1)) + 1},
                                      indices.options().dtype(at::kLong));
    if (kIsMeta) return offsets;
    const Tensor dense = indices.contiguous();
    Backend::flatten_batches({{to_buffer(dense)},
                              dense.size(0),
                              count.expect_int(),
                              rows.expect_int(),
                              are_lengths,
                              cover_rows},
                             offsets);
    return offsets;
  }

  static Tensor sparse_reduce(SparseReduce args) {
    auto& [x, op, ids, count, dim, initial, empty_value, out_dtype, validate] = args;
    const char* caller = "segment_reduce";
    const auto [reduction, dtype] = check_reduction(caller, x, op, initial, empty_value, out_dtype);
    dim = check_dim(caller, dim, {"x", x});
    check_indices(caller, {"segment_ids", ids}, {"x", x});
    TORCH_SYM_CHECK(ids.sym_size(0).sym_eq(x.sym_size(dim)).sym_and(count.sym_gt(ids.sym_size(0))),
                    "_sparse_reduce: expected an id for each of the ", x.sym_size(dim),
                    " rows and more segments than that, got ", ids.sym_size(0), " and ", count);
    Tensor out = empty_with_size(x, dim, count, dtype);
    if (kIsMeta) return out;
    if (validate || Backend::kValidates) validate_ids(caller, ids, out.size(dim));
    if (out.numel() == 0) return out;
    const Tensor dense_ids = ids.contiguous();
    const Tensor values = values_for(x, out).contiguous();
    if (!Backend::reduce_sparse(dense_ids, values, dim, reduction, out)) {
      const Tensor offsets = at::empty({out.size(dim) + 1}, ids.options().dtype(at::kLong));
      Backend::offsets_from_ids(dense_ids, offsets);
      Backend::reduce({x, dim, offsets, {}}, values, reduction, out);
    }
    return out;
  }

  static Tensor segment_reduce(SegmentReduce args) {
    auto& [x, op, offsets, ends, dim, initial, empty_value, out_dtype, validate] = args;
    const char* caller = "segment_reduce";
    const auto [reduction, dtype] = check_reduction(caller, x, op, initial, empty_value, out_dtype);
    dim = check_dim(caller, dim, {"x", x});
    Tensor out = empty_with_size(x, dim, check_offsets(caller, offsets, ends, {"x", x}), dtype);
    if (kIsMeta) return out;
    if (validate || Backend::kValidates) validate_offsets(caller, offsets, ends, x.size(dim));
    if (out.numel() > 0)
      Backend::reduce({x, dim, offsets, ends}, values_for(x, out), reduction, out);
    return out;
  }

  static Tensor segment_expand(SegmentExpand args) {
    auto& [y, offsets, ends, size, dim, mean, out_dtype] = args;
    const char* caller = "segment_expand";
    check_values(caller, {"y", y});
    const bool floating = is_floating(y.scalar_type());
    if (mean || given(ends) || out_dtype) check_floating(caller, "y", y.scalar_type());
    if (out_dtype) check_floating(caller, "out_dtype", *out_dtype);
    dim = check_dim(caller, dim, {"y", y});
    const c10::SymInt count = check_offsets(caller, offsets, ends, {"y", y});
    TORCH_CHECK(expect_equal(y.sym_size(dim), count), caller,
                ": expected y to have one entry for each of the ", count, " segments along dim ",
                dim, ", got shape ", y.sym_sizes());
    TORCH_SYM_CHECK(size.sym_ge(0), caller, ": expected size of at least 0, got ", size);
    Tensor out = empty_with_size(y, dim, size, out_dtype.value_or(y.scalar_type()));
    if (kIsMeta) return out;
    // A plain copy moves bits, so integers can pass as floats of their size.
    const auto as_floating = [&](const Tensor& tensor) {
      return floating ? tensor : tensor.view(tensor.element_size() == 8 ? at::kDouble : at::kFloat);
    };
    transform(caller,
              {.kind = Kind::Expand,
               .reduction = {.op = mean ? reduce::Op::Mean : reduce::Op::Sum},
               .y = as_floating(y.contiguous()),
               .out = as_floating(out)},
              offsets, ends, dim);
    return out;
  }

  static Tensor segment_softmax(SegmentSoftmax args) {
    auto& [x, offsets, dim] = args;
    const char* caller = "segment_softmax";
    check_floating(caller, "x", x.scalar_type());
    dim = check_dim(caller, dim, {"x", x});
    check_offsets(caller, offsets, std::nullopt, {"x", x});
    Tensor out = at::empty_symint(x.sym_sizes(), x.options());
    if (!kIsMeta)
      transform(caller, {.kind = Kind::Softmax, .x = x.contiguous(), .out = out}, offsets,
                std::nullopt, dim);
    return out;
  }

  static Tensor segment_gradient(SegmentGradient args) {
    auto& [grad, x, op, offsets, ends, dim, initial] = args;
    const char* caller = "_segment_gradient";
    check_floating(caller, "x", x.scalar_type());
    check_floating(caller, "grad", grad.scalar_type());
    check_same_device(caller, {"grad", grad}, {"x", x});
    dim = check_dim(caller, dim, {"x", x});
    const c10::SymInt count = check_offsets(caller, offsets, ends, {"x", x});
    c10::SymDimVector shape(x.sym_sizes());
    TransformCall call{.kind = Kind::SoftmaxGradient, .out = at::empty_symint(shape, x.options())};
    if (op == "softmax") {
      TORCH_CHECK(!given(ends), caller, ": expected no ends for softmax");
    } else {
      TORCH_CHECK(op == "min" || op == "max" || op == "prod" || op == "logsumexp", caller,
                  ": expected op to be one of min, max, prod, logsumexp, softmax, got '", op, "'");
      shape[dim] = count;
      call.reduction =
          check_reduction(caller, x, op, initial, std::nullopt, std::nullopt).reduction;
      call.kind = gradient_kind(op);
    }
    check_broadcasts_to(caller, {"grad", grad}, shape);
    if (kIsMeta) return call.out;
    call.x = x.contiguous();
    if (op == "softmax") {
      call.w = grad.to(x.scalar_type()).expand_symint(shape).contiguous();
    } else {
      call.y = grad.expand_symint(shape).contiguous();
    }
    transform(caller, call, offsets, ends, dim);
    return call.out;
  }
};

}  // namespace torch_ext::ops
