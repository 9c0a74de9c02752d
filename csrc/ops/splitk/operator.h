// The arguments and checks of splitk_reduce, and the way to call it from C++.
#pragma once

#include "ops/common/scaled_operator.h"

namespace torch_ext::ops {

struct SplitKArgs {
  Tensor partials;  // The result's shape, with the splits inserted at `dim`.
  Scaling scaling;
  int64_t dim = 0;
  std::optional<at::ScalarType> out_dtype;
};

struct SplitK {
  using Args = SplitKArgs;
  static constexpr const char* kName = "splitk_reduce";

  static Args pack(const Tensor& partials, const OptionalTensor& c,
                   const OptionalTensor& alpha_tensor, const OptionalTensor& beta_tensor,
                   double alpha, double beta, int64_t dim,
                   std::optional<at::ScalarType> out_dtype) {
    return {partials, {c, {alpha_tensor, alpha}, {beta_tensor, beta}}, dim, out_dtype};
  }

  static Named first(const Args& args) { return {"partials", args.partials}; }
  static ResultSpec check(const Args& args, std::optional<at::ScalarType> dtype_of_out);
  static void check_memory(const Args& args, const Tensor& out);
};

using SplitKOperator = ScaledOperator<SplitK>;

// Through the dispatcher, so with autograd.
Tensor run_splitk_reduce(const SplitKArgs& args);

}  // namespace torch_ext::ops
