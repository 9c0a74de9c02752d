// The reduction operators that have kernels, called through the dispatcher and so with autograd.
// The public segment operators reduce every way of giving segments to offsets, and call these.
#pragma once

#include "ops/common/forward_mode.h"
#include "ops/reduce/checks.h"

namespace torch_ext::ops {

template <size_t kLength>
struct OperatorName {
  std::array<char, kLength> text;

  constexpr OperatorName(const char (&name)[kLength]) : text(std::to_array(name)) {}  // NOLINT
};

template <OperatorName kName, class Signature>
struct Dispatched;

template <OperatorName kName, class... Args>
struct Dispatched<kName, Tensor(Args...)> {
  static const char* name() { return kName.text.data(); }

  Tensor operator()(Args... args) const { return handle().call(std::move(args)...); }

  static Tensor with_tangents(Args... args) {
    return call_with_tangents(handle(), std::move(args)...);
  }

 private:
  static const c10::TypedOperatorHandle<Tensor(Args...)>& handle() {
    static const auto op = c10::Dispatcher::singleton()
                               .findSchemaOrThrow(name(), "")
                               .template typed<Tensor(Args...)>();
    return op;
  }
};

inline constexpr Dispatched<"torch_ext::reduce",
                            Tensor(const Tensor& x, std::string_view op,
                                   const OptionalScalar& initial, OptionalDtype out_dtype)>
    kReduce;

inline constexpr Dispatched<"torch_ext::_segment_offsets",
                            Tensor(const Tensor& indices, bool are_lengths, c10::SymInt count,
                                   c10::SymInt rows, bool validate, std::string_view caller)>
    kSegmentOffsets;

// The reduction by sorted ids, where most segments have no rows.
inline constexpr Dispatched<"torch_ext::_sparse_reduce",
                            Tensor(const Tensor& x, std::string_view op, const Tensor& ids,
                                   c10::SymInt count, int64_t dim, const OptionalScalar& initial,
                                   const OptionalScalar& empty_value, OptionalDtype out_dtype,
                                   bool validate)>
    kSparseReduce;

inline constexpr Dispatched<"torch_ext::_segment_reduce",
                            Tensor(const Tensor& x, std::string_view op, const Tensor& offsets,
                                   const OptionalTensor& ends, int64_t dim,
                                   const OptionalScalar& initial, const OptionalScalar& empty_value,
                                   OptionalDtype out_dtype, bool validate)>
    kSegmentReduce;

// The reduction of gathered or weighted rows, which ops/edges implements.
inline constexpr Dispatched<
    "torch_ext::_edge_reduce",
    Tensor(const Tensor& x, const OptionalTensor& index, const OptionalTensor& weights,
           const OptionalTensor& offsets, const OptionalTensor& ends, const OptionalTensor& targets,
           c10::SymInt count, std::string_view op, int64_t dim, const OptionalScalar& initial,
           const OptionalScalar& empty_value, OptionalDtype out_dtype, bool validate)>
    kEdgeReduce;

// The adjoint of a segment sum, or of a mean. On CUDA, `ends` must have passed a reduction's check.
inline constexpr Dispatched<"torch_ext::_segment_expand",
                            Tensor(const Tensor& y, const Tensor& offsets,
                                   const OptionalTensor& ends, c10::SymInt size, int64_t dim,
                                   bool mean, OptionalDtype out_dtype)>
    kSegmentExpand;

inline constexpr Dispatched<"torch_ext::_segment_softmax",
                            Tensor(const Tensor& x, const Tensor& offsets, int64_t dim)>
    kSegmentSoftmax;

// The fused gradient of min, max, prod or logsumexp of x, or of "softmax", whose result is x.
inline constexpr Dispatched<"torch_ext::_segment_gradient",
                            Tensor(const Tensor& grad, const Tensor& x, std::string_view op,
                                   const Tensor& offsets, const OptionalTensor& ends, int64_t dim,
                                   const OptionalScalar& initial)>
    kSegmentGradient;

}  // namespace torch_ext::ops
