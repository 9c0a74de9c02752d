// The reduction operators that have kernels, called through the dispatcher and so with autograd.
// The public segment operators reduce every way of giving segments to offsets, and call these.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "ops/reduce/checks.h"

namespace torch_ext::ops {

template <class Signature>
class Dispatched;

template <class... Args>
class Dispatched<Tensor(Args...)> {
 public:
  constexpr explicit Dispatched(const char* name) : name_(name) {}

  const char* name() const { return name_; }

  // No two operators here share a signature, so each has a handle of its own.
  Tensor operator()(Args... args) const {
    static const auto handle =
        c10::Dispatcher::singleton().findSchemaOrThrow(name_, "").template typed<Tensor(Args...)>();
    return handle.call(std::move(args)...);
  }

 private:
  const char* name_;
};

inline constexpr Dispatched<Tensor(const Tensor& x, std::string_view op,
                                   const OptionalScalar& initial, OptionalDtype out_dtype)>
    kReduce("torch_ext::reduce");

inline constexpr Dispatched<Tensor(const Tensor& indices, bool are_lengths, c10::SymInt count,
                                   c10::SymInt rows, bool validate, std::string_view caller)>
    kSegmentOffsets("torch_ext::_segment_offsets");

inline constexpr Dispatched<Tensor(const Tensor& x, std::string_view op, const Tensor& offsets,
                                   const OptionalTensor& ends, int64_t dim,
                                   const OptionalScalar& initial, const OptionalScalar& empty_value,
                                   OptionalDtype out_dtype, bool validate)>
    kSegmentReduce("torch_ext::_segment_reduce");

// The adjoint of a segment sum, or of a mean. On CUDA, `ends` must have passed a reduction's check.
inline constexpr Dispatched<Tensor(const Tensor& y, const Tensor& offsets,
                                   const OptionalTensor& ends, c10::SymInt size, int64_t dim,
                                   bool mean, OptionalDtype out_dtype)>
    kSegmentExpand("torch_ext::_segment_expand");

inline constexpr Dispatched<Tensor(const Tensor& x, const Tensor& offsets, int64_t dim)>
    kSegmentSoftmax("torch_ext::_segment_softmax");

// The fused gradient of min, max, prod or logsumexp of x, or of "softmax", whose result is x. It
// has no gradient itself.
inline constexpr Dispatched<Tensor(const Tensor& grad, const Tensor& x, std::string_view op,
                                   const Tensor& offsets, const OptionalTensor& ends, int64_t dim,
                                   const OptionalScalar& initial)>
    kSegmentGradient("torch_ext::_segment_gradient");

}  // namespace torch_ext::ops
