// The counters from which workers draw their claims.
#pragma once

#include "kernels/core/context.h"

namespace torch_ext::gemm::hopper {

// A counter that is 0, and that no launch uses at the same time as one on the context's stream. A
// launch must leave it at 0. Null if all are taken. Copies of one captured graph have the same one.
unsigned* counter_for(const Context& context);

}  // namespace torch_ext::gemm::hopper
