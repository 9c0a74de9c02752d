#pragma once

#include "kernels/core/context.h"
#include "kernels/reduce/operators.h"

namespace torch_ext::reduce {

// Reduces `count` contiguous values to one.
void reduce_whole(const Buffer& values, int64_t count, const Reduction& reduction,
                  const Buffer& out, Context& context);

}  // namespace torch_ext::reduce
