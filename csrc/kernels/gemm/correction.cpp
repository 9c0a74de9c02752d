// What the network that corrects the Hopper kernel's model is told of a plan.
#include "kernels/gemm/cost.h"

namespace torch_ext::gemm {
namespace {

constexpr Network<kFeatureCount, 96> kNetwork{
#include "kernels/gemm/network.inc"
};

}  // namespace

Features<kFeatureCount> features_of(const Shape& given, const Plan& plan, const Times& t) {
  const Shape x = plan.swapped ? given.swapped() : given;
  const int rows = plan.tile_rows() * plan.cluster_rows;
  const int cols = plan.tile_cols() * plan.cluster_cols;
  const double all_k_blocks = t.tiles * static_cast<double>(plan.cluster_size() * x.k_blocks());
  return features_with(
      x, traits_of(x.math).bytes(),
      // Where the time goes. The fit reads the first, to know a plan that takes too much memory.
      t.penalty / t.total, t.pack / t.total, t.start / t.total, t.worker / t.total,
      t.memory / t.total, t.finish / t.total, log2_of(t.total), t.k_block.tensor / t.k_block.total,
      t.k_block.loading / t.k_block.total, t.k_block.l2 / t.k_block.total,
      t.k_blocks * t.k_block.total / t.worker,
      // How the work is spread.
      log2_of(t.k_blocks), log2_of(t.items), t.items == 1, t.active_blocks / x.sm_count,
      all_k_blocks / t.k_blocks / x.sm_count, filled(x.m, rows), filled(x.n, cols),
      log2_of(ceil_div(x.m, rows)), log2_of(ceil_div(x.n, cols)),
      // The plan, and the kind of kernel.
      plan.consumer.rows > kMmaRows, log2_of(plan.consumer.cols), plan.consumer.cols % 64 == 0,
      plan.consumer.fills_registers(), plan.pingpong, log2_of(plan.cluster_rows),
      log2_of(plan.cluster_cols), plan.swapped, log2_of(plan.split_k), plan.split_k > 1,
      plan.stream_k, plan.compact, plan.shifts, plan.sums_in_cluster, x.math == Math::Fp32,
      x.gathers(), x.long_epilogue, x.has_uneven_rows);
}

double estimate_time(const Shape& shape, const Plan& plan) {
  const Times times = model_times(shape, plan);
  return times.total * kNetwork.factor(features_of(shape, plan, times));
}

}  // namespace torch_ext::gemm
