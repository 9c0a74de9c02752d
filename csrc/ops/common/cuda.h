// From tensors to the kernels' views of them.
#pragma once

#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/ops/empty.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include "kernels/core/context.h"
#include "kernels/core/output.h"
#include "ops/common/buffers.h"
#include "ops/common/scaling.h"

namespace torch_ext::ops {

// Makes the tensor's device current, and lends its current stream and the caching allocator.
class CudaContext final : public Context {
 public:
  explicit CudaContext(const Tensor& tensor) : CudaContext(tensor.device(), 0) {}

  CudaContext(c10::Device device, int spare_sms)
      : Context(*at::cuda::getDeviceProperties(device.index()), device.index(),
                c10::cuda::getCurrentCUDAStream(device.index()), spare_sms),
        guard_(device) {}

  void* allocate(size_t bytes) override {
    return scratch_.emplace_back(c10::cuda::CUDACachingAllocator::get()->allocate(bytes)).get();
  }

  void* allocate_result(size_t bytes) override {
    const Tensor memory =
        at::empty(static_cast<int64_t>(bytes), at::device(at::kCUDA).dtype(at::kByte));
    return scratch_.emplace_back(memory.storage().set_data_ptr({})).get();
  }

  void with_own_scratch(const std::function<void()>& launches) override {
    const size_t held = scratch_.size();
    launches();
    scratch_.resize(held);
  }

  cublasLtHandle_t cublas_handle() override { return at::cuda::getCurrentCUDABlasLtHandle(); }

 private:
  c10::cuda::CUDAGuard guard_;
  c10::SmallVector<c10::DataPtr, 4> scratch_;
};

inline Scale to_scale(const Factor& factor) {
  if (!given(factor.tensor) || factor.tensor->is_cpu()) return {.value = factor.host_value()};
  return {.pointer = factor.tensor->const_data_ptr(),
          .dtype = to_dtype(factor.tensor->scalar_type()),
          .always_multiplies = factor.always_multiplies()};
}

// The stride of a tensor along a negative dimension of the shape that it is broadcast to.
inline int64_t broadcast_stride(const Tensor& tensor, int64_t dim) {
  return tensor.defined() && dim >= -tensor.dim() && tensor.size(dim) != 1 ? tensor.stride(dim) : 0;
}

// The dimensions over which several tensors are walked together, merged where all allow it.
template <size_t kTensors>
class JointLayout {
 public:
  using Strides = std::array<int64_t, kTensors>;
  struct Dim {
    int64_t size = 1;
    Strides strides{};
  };

  // From the outermost dimension to the innermost.
  void push(int64_t size, const Strides& strides) {
    if (size == 1) return;
    const auto continues = [size](int64_t outer, int64_t inner) { return outer == inner * size; };
    if (!dims_.empty() && std::ranges::equal(dims_.back().strides, strides, continues)) {
      dims_.back() = {dims_.back().size * size, strides};
    } else {
      dims_.push_back({size, strides});
    }
  }

  Dim innermost() const { return dims_.empty() ? Dim{} : dims_.back(); }

  // Of those for which is_allowed(it, whether it is the innermost).
  template <class Filter>
  Dim pop_longest(Filter is_allowed) {
    auto best = dims_.end();
    for (auto dim = dims_.begin(); dim != dims_.end(); ++dim) {
      const bool is_longer = best == dims_.end() || dim->size >= best->size;
      if (is_longer && is_allowed(*dim, dim + 1 == dims_.end())) best = dim;
    }
    if (best == dims_.end()) return {};
    const Dim longest = *best;
    dims_.erase(best);
    return longest;
  }
  Dim pop() { return dims_.empty() ? Dim{} : dims_.pop_back_val(); }

  // Takes two more dimensions as the batch, and calls visit(size, views) for each index of any
  // that are left. An undefined tensor gives an absent view.
  template <class Visit>
  void for_each_batch(const std::array<const Tensor*, kTensors>& tensors, const Dim& row,
                      const Dim& col, Visit visit) {
    if (dims_.size() > 2) std::ranges::stable_sort(dims_, {}, &Dim::size);
    const Dim inner = pop();
    const Dim outer = pop();
    int64_t count = 1;
    for (const Dim& dim : dims_) count *= dim.size;
    for (int64_t index = 0; index < count; ++index) {
      std::array<MatrixView, kTensors> views;
      for (size_t t = 0; t < kTensors; ++t) {
        const Tensor& tensor = *tensors[t];
        if (!tensor.defined()) continue;
        auto* data = static_cast<char*>(const_cast<void*>(tensor.const_data_ptr()));
        views[t] = {data + offset(index, t) * tensor.element_size(),
                    to_dtype(tensor.scalar_type()),
                    {outer.strides[t], inner.strides[t], row.strides[t], col.strides[t]}};
      }
      visit(Coord{outer.size, inner.size, row.size, col.size}, views);
    }
  }

 private:
  int64_t offset(int64_t index, size_t tensor) const {
    int64_t elements = 0;
    for (const Dim& dim : dims_) {
      elements += index % dim.size * dim.strides[tensor];
      index /= dim.size;
    }
    return elements;
  }

  c10::SmallVector<Dim, 4> dims_;
};

// c, or an undefined tensor if it is absent or known not to be read.
inline Tensor source_to_read(const Scaling& scaling) {
  return given(scaling.c) && !to_scale(scaling.beta).is_number(0) ? *scaling.c : Tensor();
}

}  // namespace torch_ext::ops
