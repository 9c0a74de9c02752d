// The arguments and checks of splitk_reduce, and the way to call it from C++.
#pragma once

#include "ops/common/scaled_operator.h"

namespace torch_ext::ops {

struct SplitKArgs {
  static constexpr const char *kName = "_splitk_reduce", *kCaller = "splitk_reduce";
  Tensor partials;  // The result's shape, with the splits inserted at `dim`.
  Scaling scaling;
  int64_t dim = 0;
  std::optional<at::ScalarType> out_dtype;

  static auto fields(auto& x) {
    auto& [c, alpha, beta] = x.scaling;
    return std::tie(x.partials, c, alpha.tensor, beta.tensor, alpha.number, beta.number, x.dim,
                    x.out_dtype);
  }

  Named first() const { return {"partials", partials}; }
  ResultSpec check(OptionalDtype dtype_of_out = {}) const;
  void check_memory(const Tensor& out) const;
};

using SplitKOperator = ScaledOperator<SplitKArgs>;

// Through the dispatcher, so with autograd.
inline Tensor run_splitk_reduce(const SplitKArgs& args) { return call(args); }

// The gradient of a broadcast: factor * x, summed down to `shape` and rounded once.
Tensor scaled_sum_to(const Tensor& x, const Factor& factor, c10::SymIntArrayRef shape,
                     at::ScalarType dtype);

}  // namespace torch_ext::ops
