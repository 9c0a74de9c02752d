// The operators behind rms_norm and layer_norm.
#pragma once

#include "ops/common/steps.h"

namespace torch_ext::ops {

struct NormOptions {
  double eps = 0, offset = 0;
  // For layer_norm.
  bool centers = false;
};

// Why a norm without a residual gives its input's values as a second result. That is what it saves.
struct Second {
  // A residual sum reads it, whose gradient the backward kernel then adds. It may be a view.
  bool skips = false;
  // The program may change the input.
  bool copies = false;

  bool is_given() const { return skips || copies; }
};

// Gives the result and, with a residual, the sum.
struct Norm {
  static constexpr const char* kName = "_norm";
  static constexpr const char* kSchema =
      "Tensor input, Tensor? weight, Tensor? bias, Tensor? residual, float eps, float offset, "
      "bool centers, bool skips=False, bool copies=False, ScalarType? dtype=None";
  Tensor input;
  TensorOrNone weight, bias, residual;
  NormOptions options;
  Second second;
  // Of the result, if it is not that of what is normalised.
  OptionalDtype dtype;
  // No argument: if set, the autograd node takes these outputs, which its caller has made.
  const variable_list* made = nullptr;

  static auto fields(auto& x) {
    return std::tie(x.input, x.weight, x.bias, x.residual, x.options.eps, x.options.offset,
                    x.options.centers, x.second.skips, x.second.copies, x.dtype);
  }

  bool gives_pair() const { return second.is_given() || residual.defined(); }
  // Of what is normalised.
  ResultSpec check() const;
  variable_list run() const;
  variable_list unfused() const;
  variable_list differentiate(const Norm& to) const;
  // For a caller that may give an input as its result, which the operator may not.
  Norm without_needless_copy() const;
  variable_list call_without_needless_copy() const;
};

// Gives the gradients that have a type, in their order. The input is the sum, if there was one.
struct NormBackward {
  static constexpr const char* kName = "_norm_backward";
  static constexpr size_t kGradients = 4;
  Tensor grad, input;
  TensorOrNone weight, sum_grad;
  NormOptions options;
  // Of the input, the weight, the bias and the residual.
  std::array<OptionalDtype, kGradients> dtypes;

  static auto fields(auto& x) {
    return std::tie(x.grad, x.input, x.weight, x.sum_grad, x.options.eps, x.options.offset,
                    x.options.centers, x.dtypes[0], x.dtypes[1], x.dtypes[2], x.dtypes[3]);
  }

  variable_list run() const;
  variable_list unfused() const;
};

// The outputs are contiguous and not empty. A gradient that is not wanted is undefined.
void norm_cpu(const Norm& args, const variable_list& outputs);
void norm_backward_cpu(const NormBackward& args, const variable_list& grads);
void norm_cuda(const Norm& args, const variable_list& outputs);
void norm_backward_cuda(const NormBackward& args, const variable_list& grads);

}  // namespace torch_ext::ops
