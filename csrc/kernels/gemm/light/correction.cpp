// What the network that corrects the light kernels' model is told of a plan.
#include "kernels/gemm/light/cost.h"

namespace torch_ext::gemm::light {
namespace {

constexpr Network<kFeatureCount, 64> kNetwork{
#include "kernels/gemm/light/network.inc"
};

}  // namespace

Features<kFeatureCount> features_of(const Shape& shape, const Plan& plan, const Times& t) {
  const bool swaps = plan.swaps(shape.product.m, shape.product.n);
  const gemm::Shape x = swaps ? shape.product.swapped() : shape.product;
  return features_with(x, shape.bytes,
                       // Where the time goes, and how the work is spread.
                       log2_of(t.total), t.busy / t.total, t.cache / t.total, t.memory / t.total,
                       t.chain / t.total, t.finish / t.total, log2_of(t.blocks / x.sm_count),
                       log2_of(t.waves), log2_of(t.steps), filled(x.m, plan.tile_rows()),
                       filled(x.n, plan.tile_cols()),
                       // The plan.
                       plan.path == Path::Stream, swaps, log2_of(plan.rows), log2_of(plan.cols),
                       log2_of(plan.row_warps), log2_of(plan.col_warps), log2_of(plan.k_lanes),
                       log2_of(plan.slices), plan.slices > 1);
}

double estimate_time(const Shape& shape, const Plan& plan) {
  const Times times = model_times(shape, plan);
  return times.total * kNetwork.factor(features_of(shape, plan, times));
}

}  // namespace torch_ext::gemm::light
