// What a kernel offers the policy that turns its sums into results. The linear epilogue is written
// against it, and runs in every kernel that adds. All others are made in kernels/epilogues.
#pragma once

#include <concepts>

#include "kernels/core/fragment.cuh"
#include "kernels/core/output.h"

namespace torch_ext {

// Stands for an epilogue's own functions, which take fragments of any size and return one.
struct AnyStep {
  template <class Fragment, class... Others>
  TX_DEVICE Fragment operator()(const Fragment& x, const Others&...) const {
    return x;
  }
};

// A thread's part of the result, in registers. It does all loading, staging and storing.
template <class V>
concept Values = requires(V& values, AnyStep step) {
  values.map(step);           // x = step(x)
  values.combine_bias(step);  // x = step(x, bias), if there is a bias
  values.combine_c(step);     // x = step(x, c), once, and only if the epilogue reads c
  // Last of all: out = step(x) and pre_activation = x. With `false`, just out = x.
  values.store(true, step);
};

// An epilogue that needs more than an Output names its own Params, and its count of factors. It
// runs only on whole tiles of the Hopper kernel.
template <class E>
concept HasOwnParams = std::constructible_from<E, const Output&, const typename E::Params&>;

// Besides, `operator()(Values auto&) const` runs it. It is constructed once the previous kernel has
// ended, so it may read device scalars.
template <class E>
concept Epilogue = (std::constructible_from<E, const Output&> ||
                    HasOwnParams<E>)&&requires(const E& epilogue) {
  // Asked before the main loop, which then hides the loading of c.
  { epilogue.reads_c() } -> std::same_as<bool>;
};

}  // namespace torch_ext
