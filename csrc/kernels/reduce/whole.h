#pragma once

#include "kernels/core/context.h"
#include "kernels/reduce/operators.h"

namespace torch_ext::reduce {

// So many values may lie in a view that is not one contiguous row.
inline constexpr int64_t kMaxStridedValues = std::numeric_limits<int32_t>::max();

// Reduces the values to one, in the order of their indices.
void reduce_whole(const MatrixView& values, const Coord& size, const Reduction& reduction,
                  const Buffer& out, Context& context);

}  // namespace torch_ext::reduce
