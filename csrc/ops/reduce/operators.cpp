// Schemas of the reductions, and the public segment operators, which turn their segments to
// offsets.
#include "ops/reduce/backend.h"

namespace torch_ext::ops {
namespace {

// A negative size is left to the check of the segments, which names its cause.
c10::SymInt read_size(const Tensor& size) { return size.clamp_min(0).item().toSymInt(); }

// The ways to give segments, of which the user picks one.
struct SegmentArgs {
  const char* caller;
  Named values;
  const OptionalTensor& offsets;
  const OptionalTensor& lengths;
  const OptionalTensor& segment_ids;

  void check() const {
    const int ways = int{given(offsets)} + int{given(lengths)} + int{given(segment_ids)};
    TORCH_CHECK(ways == 1, caller,
                ": expected exactly one of offsets, lengths and segment_ids, got ", ways);
    if (given(offsets)) check_indices(caller, {"offsets", *offsets}, values);
    if (given(lengths)) check_indices(caller, {"lengths", *lengths}, values);
    if (given(segment_ids)) check_indices(caller, {"segment_ids", *segment_ids}, values);
  }

  // Whether they are ids, and so few that an offset for each segment would be most of the work.
  bool are_mostly_empty(int64_t dim, const c10::SymInt& count) const {
    // One block reduces a long run, which takes little time only beside a much larger result.
    constexpr int64_t kFewRows = 8192;
    if (!given(segment_ids)) return false;
    check();
    const Tensor& x = values.tensor;
    const c10::SymInt rows = x.sym_size(check_dim(caller, dim, values));
    return TORCH_STATICALLY_KNOWN_TRUE(rows.sym_eq(segment_ids->sym_size(0))) &&
           TORCH_STATICALLY_KNOWN_TRUE(count.sym_gt(rows)) &&
           TORCH_STATICALLY_KNOWN_TRUE(rows.sym_le(kFewRows).sym_or(count.sym_gt(rows * 8)));
  }

  // Synchronises.
  c10::SymInt count_from_ids() const {
    if (TORCH_GUARD_OR_FALSE(segment_ids->sym_size(0).sym_eq(0))) return 0;
    return read_size(segment_ids->select(0, -1).add(1));
  }

  // Synchronises, unless the segments are ids.
  c10::SymInt rows_covered() const {
    if (given(segment_ids)) return segment_ids->sym_size(0);
    if (given(offsets)) check_offsets(caller, *offsets, std::nullopt, values);
    return read_size(given(offsets) ? offsets->select(0, -1) : lengths->sum());
  }

  Tensor to_offsets(const c10::SymInt& rows, const std::optional<c10::SymInt>& count,
                    bool validate) const {
    if (given(offsets)) return *offsets;
    if (given(lengths))
      return call(SegmentOffsets{*lengths, true, lengths->sym_size(0), rows, validate, caller});
    TORCH_CHECK(expect_equal(segment_ids->sym_size(0), rows), caller,
                ": expected segment_ids to have one entry for each of the ", rows, " rows, got ",
                segment_ids->sym_size(0));
    return call(SegmentOffsets{*segment_ids, false, count ? *count : count_from_ids(), rows,
                               validate, caller});
  }

  // For the operators whose values, or else their index, have one entry for each row.
  Tensor offsets_along(int64_t dim, const OptionalTensor& ends,
                       const std::optional<c10::SymInt>& count, bool validate,
                       const OptionalTensor& index = {}) const {
    check();
    TORCH_CHECK(!given(ends) || given(offsets), caller, ": expected offsets with ends");
    dim = check_dim(caller, dim, values);
    if (given(index)) check_indices(caller, {"index", *index}, values);
    Tensor result = to_offsets(given(index) ? index->sym_size(0) : values.tensor.sym_size(dim),
                               count, validate);
    const c10::SymInt found = check_offsets(caller, result, ends, values);
    TORCH_CHECK(!count || expect_equal(*count, found), caller,
                ": expected num_segments to be None or the ", found, " segments given, got ",
                *count);
    return result;
  }
};

// The dispatcher knows an optional SymInt only by value.
// NOLINTBEGIN(performance-unnecessary-value-param)
Tensor public_segment_reduce(const Tensor& x, std::string_view op, const OptionalTensor& offsets,
                             const OptionalTensor& ends, const OptionalTensor& lengths,
                             const OptionalTensor& segment_ids,
                             std::optional<c10::SymInt> num_segments, int64_t dim,
                             const OptionalScalar& initial, const OptionalScalar& empty_value,
                             OptionalDtype out_dtype, bool validate, const OptionalTensor& index,
                             const OptionalTensor& weights) {
  const SegmentArgs segments{"segment_reduce", {"x", x}, offsets, lengths, segment_ids};
  if (num_segments && !given(ends) && !given(index) && !given(weights) &&
      segments.are_mostly_empty(dim, *num_segments)) {
    return call(SparseReduce{x, op, *segment_ids, *num_segments, dim, initial, empty_value,
                             out_dtype, validate});
  }
  const Tensor bounds = segments.offsets_along(dim, ends, num_segments, validate, index);
  if (given(index) || given(weights)) {
    const Edges edges{index, weights, bounds, ends, {}, dim};
    const c10::SymInt count = check_offsets(segments.caller, bounds, ends, segments.values);
    return call(EdgeReduce{x, edges, count, op, initial, empty_value, out_dtype, validate});
  }
  return call(SegmentReduce{x, op, bounds, ends, dim, initial, empty_value, out_dtype,
                            validate && given(offsets)});
}

Tensor public_segment_softmax(const Tensor& x, const OptionalTensor& offsets,
                              const OptionalTensor& lengths, const OptionalTensor& segment_ids,
                              std::optional<c10::SymInt> num_segments, int64_t dim) {
  const SegmentArgs segments{"segment_softmax", {"x", x}, offsets, lengths, segment_ids};
  return call(
      SegmentSoftmax{x, segments.offsets_along(dim, std::nullopt, num_segments, false), dim});
}

Tensor public_segment_expand(const Tensor& y, const OptionalTensor& offsets,
                             const OptionalTensor& lengths, const OptionalTensor& segment_ids,
                             std::optional<c10::SymInt> size, int64_t dim) {
  const SegmentArgs segments{"segment_expand", {"y", y}, offsets, lengths, segment_ids};
  segments.check();
  const c10::SymInt count = y.sym_size(check_dim(segments.caller, dim, segments.values));
  const c10::SymInt rows = size ? *size : segments.rows_covered();
  return call(SegmentExpand{y, segments.to_offsets(rows, count, false), std::nullopt, rows, dim});
}

// NOLINTEND(performance-unnecessary-value-param)

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  for (const char* schema : {
           "reduce(Tensor x, str op='sum', *, Scalar? initial=None, ScalarType? out_dtype=None) -> "
           "Tensor",
           "segment_reduce(Tensor x, str op='sum', *, Tensor? offsets=None, Tensor? ends=None, "
           "Tensor? lengths=None, "
           "Tensor? segment_ids=None, SymInt? num_segments=None, int dim=0, Scalar? initial=None, "
           "Scalar? empty_value=None, ScalarType? out_dtype=None, bool validate=False, Tensor? "
           "index=None, Tensor? weights=None) -> Tensor",
           "segment_softmax(Tensor x, *, Tensor? offsets=None, Tensor? lengths=None, Tensor? "
           "segment_ids=None, "
           "SymInt? num_segments=None, int dim=0) -> Tensor",
           "segment_expand(Tensor y, *, Tensor? offsets=None, Tensor? lengths=None, Tensor? "
           "segment_ids=None, "
           "SymInt? size=None, int dim=0) -> Tensor",
           "_segment_offsets(Tensor indices, bool are_lengths, SymInt count, SymInt rows, bool "
           "validate, str caller) -> Tensor",
           "_flat_offsets(Tensor indices, SymInt rows, bool are_lengths, bool cover_rows) -> "
           "Tensor",
           "_sparse_reduce(Tensor x, str op, Tensor ids, SymInt count, int dim, Scalar? initial, "
           "Scalar? empty_value, ScalarType? out_dtype, bool validate) -> Tensor",
           "_segment_reduce(Tensor x, str op, Tensor offsets, Tensor? ends, int dim, Scalar? "
           "initial, "
           "Scalar? empty_value, ScalarType? out_dtype, bool validate) -> Tensor",
           "_segment_expand(Tensor y, Tensor offsets, Tensor? ends, SymInt size, int dim, bool "
           "mean, ScalarType? out_dtype) -> Tensor",
           "_segment_softmax(Tensor x, Tensor offsets, int dim) -> Tensor",
           "_segment_gradient(Tensor grad, Tensor x, str op, Tensor offsets, Tensor? ends, int "
           "dim, Scalar? initial) -> Tensor",
       }) {
    define_operator(library, schema);
  }
  library.impl("segment_reduce", TORCH_FN(public_segment_reduce));
  library.impl("segment_softmax", TORCH_FN(public_segment_softmax));
  library.impl("segment_expand", TORCH_FN(public_segment_expand));
  ReductionOperators<MetaBackend>::implement(library, c10::DispatchKey::Meta);
}

}  // namespace torch_ext::ops
