// The producer for a sum of two products: K runs over one pair of operands, and then over another.
#pragma once

#include "kernels/gemm/hopper/tma_producer.cuh"

namespace torch_ext::gemm::hopper {

struct ChainedParams {
  TmaParams first;
  // Of operands with the same sizes and layouts.
  CUtensorMap second_maps[2];
  // The first pair's k blocks.
  int seam;
};

template <Math kMath>
class ChainedProducer : TmaProducer<kMath> {
  using Base = TmaProducer<kMath>;

 public:
  using Params = ChainedParams;

  TX_DEVICE static void prefetch(const Params& params, int warp) {
    Base::prefetch(params.first, warp);
  }

  TX_DEVICE static bool takes_part(const Params& params, int warp) {
    return Base::takes_part(params.first, warp);
  }

  TX_DEVICE ChainedProducer(const Params& params, const BlockParams& block, int warp)
      : Base(params.first, block, warp), params_(params) {}

  template <class Callback>
  TX_DEVICE void load(const WorkTile& tile, StageWriter& stages, Callback before_loading) const {
    const auto corner_at = this->corners_of(tile);
    before_loading();
    int k_block = tile.k_first;
#pragma unroll 1
    for (int left = tile.k_blocks; left > 0; --left) {
      const bool is_second = k_block >= params_.seam;
      this->load_stage(stages, is_second ? params_.second_maps[this->job_.is_of_b] : this->map_,
                       corner_at(is_second ? k_block - params_.seam : k_block));
      stages.advance();
      if (++k_block == tile.k_end()) k_block = tile.k_begin;
    }
  }

 private:
  const Params& params_;
};

}  // namespace torch_ext::gemm::hopper
