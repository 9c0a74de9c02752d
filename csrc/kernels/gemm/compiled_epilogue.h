// An epilogue's kernels, as the host sees them. compile_epilogue.cuh makes them.
#pragma once

#include "kernels/gemm/hopper/params.h"
#include "kernels/reduce/splitk.h"

namespace torch_ext::gemm {

struct CompiledEpilogue {
  // The tiles for which the Hopper kernel is compiled. A math with none takes the cuBLAS path.
  TileFilter has_tile;
  hopper::DenseLaunch* (*hopper_launch)(Math);
  // Adds up the partials of the split tiles, and runs the epilogue.
  void (*finish)(const hopper::DenseParams&, const Context&);
  // The epilogue alone, on a product that lies in memory.
  reduce::SplitKReduce* apply;
  // Whether cuBLAS's own scaling and bias can stand in for it.
  bool is_linear;
  // Without it, every unaligned operand is packed.
  hopper::ShiftedLaunch* launch_shifted;
};

extern const CompiledEpilogue kLinearEpilogue;

}  // namespace torch_ext::gemm
