// Products with low-rank terms, such as LoRA's. Where it can, the Hopper kernel takes a term as
// more steps of K. A term of zeros leaves the bits that the product has without it.
#pragma once

#include <span>

#include "kernels/gemm/route.h"

namespace torch_ext::gemm {

// a * b^T is added to the sums of one segment of N. With a K of 0, that segment has no term.
struct Term {
  Operand a, b;

  bool is_empty() const { return a.size.col == 0; }
};

// One product with a segment of K more. The terms of several segments of N must share their a.
Problem with_terms(Problem problem, std::span<const Term> terms);

// `problem` is one matrix with an alpha of 1 and one segment of K. It has a term for each segment
// of N, or none at all. With an activation, its result is contiguous.
void run_adapted(const Problem& problem, std::span<const Term> terms, const Forced& forced,
                 Context& context);

}  // namespace torch_ext::gemm
