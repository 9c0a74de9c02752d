#pragma once

#include "kernels/core/context.h"
#include "kernels/gemm/light/plan.h"
#include "kernels/gemm/problem.h"
#include "kernels/reduce/splitk.h"

namespace torch_ext::gemm::light {

// These take a problem with k > 0, and operands other than FP8.

Shape shape_of(const Problem& problem, Path otherwise, const Context& context);

void run(const Problem& problem, const Plan& plan, Context& context);

// For a problem that is swapped if the plan says so, and a plan with no empty slice. Slice i is
// stored at outer index i * size.outer, unless a cluster of the direct kernel adds them up.
void launch_direct(const Problem& problem, const Plan& plan, const Context& context);
void launch_stream(const Problem& problem, const Plan& plan, const Context& context);

// The sums are the result, and its rows are contiguous. A shallow product spends most of its time
// in the epilogue, so this case has a shorter one.
inline bool only_stores(const Output& output) {
  return !output.c && !output.bias && output.alpha.is_number(1) &&
         output.activation == Activation::None && output.out.stride.col == 1;
}

}  // namespace torch_ext::gemm::light
