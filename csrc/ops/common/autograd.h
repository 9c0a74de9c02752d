// What the backward passes of the products and the blocks share.
#pragma once

#include <ATen/OpMathType.h>
#include <torch/csrc/autograd/custom_function.h>

#include "ops/common/scaling.h"

namespace torch_ext::ops {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

inline OptionalTensor as_optional(const Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

inline bool requires_grad(const OptionalTensor& tensor) {
  return given(tensor) && tensor->requires_grad();
}

// In the type that it is computed in.
inline Tensor widened(const Tensor& x) { return x.to(at::toOpMathType(x.scalar_type())); }

inline bool is_by_columns(const Tensor& matrix) {
  return is_known_one(matrix.sym_stride(-2)) && !is_known_one(matrix.sym_stride(-1));
}

// Views and products cost the host less when a backward pass has nothing to track.
class BackwardGuard {
 public:
  explicit BackwardGuard(const Tensor& grad) {
    if (!c10::GradMode::is_enabled() && !has_tangent(grad)) below_.emplace();
  }

 private:
  c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
  std::optional<at::AutoDispatchBelowADInplaceOrView> below_;
};

// Each entry costs the host a little, so the usual 1 is left out.
inline void save_numbers(AutogradContext* context, const Scaling& scaling) {
  if (scaling.alpha.number != 1) context->saved_data["alpha"] = scaling.alpha.number;
  if (scaling.beta.number != 1) context->saved_data["beta"] = scaling.beta.number;
}

inline std::optional<double> saved_number(AutogradContext* context, const char* name) {
  const auto entry = context->saved_data.find(name);
  if (entry == context->saved_data.end()) return std::nullopt;
  return entry->second.toSymFloat().guard_float(__FILE__, __LINE__);
}

inline std::pair<Factor, Factor> saved_factors(AutogradContext* context, const Tensor& alpha,
                                               const Tensor& beta) {
  return {{as_optional(alpha), saved_number(context, "alpha").value_or(1)},
          {as_optional(beta), saved_number(context, "beta").value_or(1)}};
}

// The shapes and types of a function's leading tensor arguments, some of which may be absent.
// A gradient needs them even where the tensor itself is not kept.
class SavedInputs {
 public:
  static void save(AutogradContext* context, std::initializer_list<OptionalTensor> inputs);
  explicit SavedInputs(AutogradContext* context);

  // save_for_backward, where `weights` are positions both of `tensors` and of the inputs. For a
  // view of a leaf it keeps the leaf, whose memory ZeRO-3 frees by replacing its data. A weight
  // that was dequantised is made again.
  static void save_tensors(AutogradContext* context, variable_list tensors,
                           std::initializer_list<size_t> weights);
  // Without `makes_again` such a weight is undefined, for a pass that wants one at a time.
  variable_list tensors(bool makes_again = true) const;
  // `tensors[i]`, or that weight if it was left undefined.
  Tensor weight(const variable_list& tensors, size_t i) const;

  // `values` in the place of an input that was not kept itself. Second derivatives flow on to that.
  Tensor in_place_of(size_t input, const Tensor& values) const;
  // The same, for one in which the result is linear.
  Tensor zeros_for(size_t input, const at::TensorOptions& options) const;

  size_t count() const { return inputs_.size(); }
  bool is_given(size_t input) const { return inputs_[input].edge.has_value(); }
  // In this pass. A later one may ask for the second derivative by any input.
  bool needs_grad(size_t input) const { return inputs_[input].needs_grad; }
  c10::SymIntArrayRef shape(size_t input) const { return inputs_[input].shape; }
  at::ScalarType dtype(size_t input) const { return inputs_[input].dtype; }
  OptionalDtype dtype_if_wanted(size_t input) const {
    return needs_grad(input) ? OptionalDtype(dtype(input)) : std::nullopt;
  }

 private:
  struct Input {
    bool needs_grad = false;
    at::ScalarType dtype = at::kFloat;
    c10::SymDimVector shape;
    std::optional<size_t> edge;
  };
  AutogradContext* context_;
  c10::SmallVector<Input, 6> inputs_;
};

// The first `rank` dimensions of `full`, apart by whether a tensor of `shape`, aligned to the
// right of `full`, was broadcast along them.
struct BroadcastDims {
  c10::DimVector kept;
  c10::DimVector summed;
  c10::SymInt summed_size = 1;

  BroadcastDims(c10::SymIntArrayRef full, c10::SymIntArrayRef shape, int64_t rank);
};

// `x` repeated to `shape`, as a gradient that shares no memory with another.
Tensor expand_gradient_to(const Tensor& x, c10::SymIntArrayRef shape);

// The sum of grad * x, in at least fp32; undefined if x is.
Tensor sum_of_products(const Tensor& grad, const Tensor& x);

// Such a sum, or 0 if it is undefined, as the gradient of `factor`.
Tensor as_gradient_of(const Tensor& factor, const Tensor& sum);

}  // namespace torch_ext::ops
