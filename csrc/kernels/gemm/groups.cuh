#pragma once

#include "kernels/core/launch.cuh"
#include "kernels/gemm/groups.h"

namespace torch_ext::gemm {

TX_DEVICE void check_group(const Groups& groups, int64_t begin, int64_t end) {
  TX_DEVICE_CHECK(0 <= begin && begin <= end && end <= groups.length,
                  "the offsets of groups must be in order and lie within the rows");
}

}  // namespace torch_ext::gemm
