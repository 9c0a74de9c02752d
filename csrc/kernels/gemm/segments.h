// Products whose operands lie in several tensors. Segments of K give a sum of products, and
// segments of N give several weights one launch, with their results side by side.
#pragma once

#include <span>

#include "kernels/gemm/route.h"

namespace torch_ext::gemm {

// Each segment of K has `across` of them, in this order. Only b has more than one.
Operand joined(std::vector<Operand> segments, int across);

// A b of two weights of one size, of which each tile takes the same rows. Only an epilogue that
// expects two factors can make sense of that.
Operand paired(const Operand& first, const Operand& second);

// The product of one segment of K and one of N, with the whole's epilogue.
Problem product_of(const Problem& whole, int k, int n);

bool takes_one_launch(const Problem& problem, const Options& options, const Context& context);

// For `run`. Where the Hopper kernel does not serve, the segments are products of their own. What
// lies between the results of two segments may be overwritten.
void run_segments(const Problem& problem, const Options& options, Context& context);

}  // namespace torch_ext::gemm
