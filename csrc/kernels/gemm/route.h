// The entrance to the GEMM kernels: picks a path and a plan, and runs them.
#pragma once

#include <optional>

#include "kernels/core/context.h"
#include "kernels/gemm/light/plan.h"
#include "kernels/gemm/parts.h"

namespace torch_ext::gemm {

struct Options {
  // With a number, a row of the result does not depend on the others.
  std::optional<int> split_k;
  Forced forced;
  // Forced too, where the problem allows a light kernel.
  std::optional<light::Plan> light_plan;
  // The output's pre-activation gets the plain sums instead. Only without split_k.
  bool keeps_product = false;
  // For a part of a product: as in Shape, and whether its output is the whole's fp32 sums.
  std::optional<int64_t> given_allowance;
  bool adds_in_place = false;
};

struct Route {
  Path path;
  // Whether an operand is first copied.
  bool packs = false;
  // Of the Hopper kernel, or of a light one.
  Plan plan;
  light::Plan light_plan;
  // If set, each part takes a route of its own, within this many bytes.
  std::optional<Cut> cut;
  int64_t allowance = 0;
  // What the parts get for their split_k.
  std::optional<int> split_k;
};

// Hopper or Cublas, for a product that is not empty. A light kernel may still take it from either.
Path path_for(DType operands, bool allow_tf32, const Forced& forced, const Context& context);

// May swap the problem's operands.
Route choose_route(Problem& problem, const Options& options, const Context& context);

void run(Problem problem, const Options& options, Context& context);

}  // namespace torch_ext::gemm
