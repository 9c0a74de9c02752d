#include "kernels/gemm/plan.h"

namespace torch_ext::gemm {

Plan choose_plan(const Shape& shape) {
  Plan plan;
  plan.cluster_rows = shape.m > plan.tile_rows() ? 2 : 1;
  return plan;
}

}  // namespace torch_ext::gemm
