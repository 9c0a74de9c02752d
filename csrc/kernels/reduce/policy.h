// Tuning of the device-wide and the segmented reduction, as data.
#pragma once

#include "kernels/core/common.h"

namespace torch_ext::reduce {

// The same everywhere, since they shape the kernels' code.
inline constexpr int kLoadsInFlight = 8;
inline constexpr int kReduceThreads = 256;

struct Policy {
  // Blocks that can finish a small input in one launch, through each other's shared memory.
  int cluster_size;
  // Rounds of loads that they may take before a second launch is the cheaper way.
  int single_launch_rounds;
  // Blocks for each SM on a large input. More than fit at once even out the SMs' speeds.
  int blocks_per_sm;
};

inline constexpr Policy kHopperPolicy{
    .cluster_size = 8, .single_launch_rounds = 2, .blocks_per_sm = 32};
inline constexpr Policy kPortablePolicy{
    .cluster_size = 1, .single_launch_rounds = 4, .blocks_per_sm = 32};

}  // namespace torch_ext::reduce
