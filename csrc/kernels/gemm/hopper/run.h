#pragma once

#include "kernels/gemm/hopper/params.h"
#include "kernels/gemm/problem.h"

namespace torch_ext::gemm::hopper {

// For operands of up to 32 bits.
Math math_of(const Problem& problem);

// The same before and after the operands are packed.
Shape shape_of(Problem problem, int split_k, const Context& context);

enum class Addresses : uint8_t { Ignored, Heeded };

// With what an unaligned operand costs, for a product that `run` takes.
Shape plain_shape_of(const Problem& problem, int split_k, const Context& context,
                     Addresses addresses = Addresses::Ignored);

// Whether `run` first copies an operand.
bool packs(const Problem& problem, const Plan& plan);

// All but the schedule, for a problem whose operands are packed, and swapped if the plan is.
DenseParams make_params(const Problem& problem, const Plan& plan, const Context& context);

// Of such a problem, calls back with the parameters of each launch that the plan takes.
void for_each_launch(const Problem& problem, const Plan& plan, Context& context,
                     const std::function<void(const DenseParams&)>& launch);

// Runs a problem with operands of up to 32 bits and k > 0, where the target is Wgmma.
void run(const Problem& problem, const Plan& plan, Context& context);

}  // namespace torch_ext::gemm::hopper
