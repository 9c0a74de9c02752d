// The arguments and checks of splitk_reduce, and the way to call it from C++.
#pragma once

#include "ops/common/scaled_operator.h"

namespace torch_ext::ops {

struct SplitKArgs {
  static constexpr const char* kName = "_splitk_reduce";
  Tensor partials;  // The result's shape, with the splits inserted at `dim`.
  Scaling scaling;
  int64_t dim = 0;
  std::optional<at::ScalarType> out_dtype;

  static auto fields(auto& x) {
    auto& [c, alpha, beta] = x.scaling;
    return std::tie(x.partials, c, alpha.tensor, beta.tensor, alpha.number, beta.number, x.dim,
                    x.out_dtype);
  }
};

struct SplitK {
  using Args = SplitKArgs;
  static constexpr const char* kName = "splitk_reduce";

  static Named first(const Args& args) { return {"partials", args.partials}; }
  static ResultSpec check(const Args& args, std::optional<at::ScalarType> dtype_of_out);
  static void check_memory(const Args& args, const Tensor& out);
};

using SplitKOperator = ScaledOperator<SplitK>;

// Through the dispatcher, so with autograd.
inline Tensor run_splitk_reduce(const SplitKArgs& args) { return call(args); }

}  // namespace torch_ext::ops
