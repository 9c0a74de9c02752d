// The producer of a grouped product. One operand of 16 bits may be gathered, by warps of its own.
// Where the groups cut the rows, b may have segments of N, and ungathered operands segments of K.
#pragma once

#include "kernels/core/stream.cuh"
#include "kernels/gemm/hopper/grouped.h"
#include "kernels/gemm/hopper/tma_producer.cuh"

namespace torch_ext::gemm::hopper {

// One of the gathering warps, which takes half of the stage's rows. A shuffle between two copies
// would stall for longer than a copy may take, so a lane first has the sources of all its rows.
class RowGatherer {
  static constexpr int kBlockK = block_k(Math::Bf16);
  static constexpr int kLanesPerRow = kBlockKBytes / kVectorBytes;
  static constexpr int kRowStep = kWarpSize / kLanesPerRow;
  static constexpr int kZeros = -1;
  // Of a lane's part of 32 rows.
  using Sources = Fragment<int, kWarpSize / kRowStep>;

 public:
  TX_DEVICE RowGatherer(const GroupProducerParams& params, const BlockParams& block, int half)
      : job_(params.gather), block_(block), cuts_sum_(params.cuts_sum), half_(half) {}

  // Lane 0 holds the tile.
  TX_DEVICE void load(const WorkTile& tile, StageWriter& stages) const {
    cuts_sum_ ? load_along_sum(tile, stages) : load_along_rows(tile, stages);
  }

 private:
  // Of a, in a tile of one box or two.
  TX_DEVICE void load_along_rows(const WorkTile& tile, StageWriter& stages) const {
    const int first = half_ * job_.boxes * kWarpSize;
    const int row = from_lane_0(tile.origin.row) + first + lane_id();
    const int end = from_lane_0(tile.row_end);
    const int own = source_if(row < end, row);
    const int own_later = source_if(job_.boxes > 1 && row + kWarpSize < end, row + kWarpSize);
    const Sources sources = spread(own);
    const Sources later_sources = spread(own_later);
    int k = from_lane_0(tile.k_first);
#pragma unroll 1
    for (int left = from_lane_0(tile.k_blocks); left > 0; --left, k += kBlockK) {
      stages.fill_by_copies([&](uint32_t stage) {
        copy_rows(sources, k, stage + first * kBlockKBytes);
        if (job_.boxes > 1) copy_rows(later_sources, k, stage + (first + kWarpSize) * kBlockKBytes);
      });
    }
  }

  TX_DEVICE void load_along_sum(const WorkTile& tile, StageWriter& stages) const {
    const int col = from_lane_0(job_.is_of_b ? tile.origin.col : tile.origin.row);
    const int offset = (job_.is_of_b ? block_.b_offset : 0) + half_ * kWarpSize * kBlockKBytes;
    int k = from_lane_0(tile.k_first) + half_ * kWarpSize + lane_id();
    int own = source_if(k >= from_lane_0(tile.k_begin), k);
#pragma unroll 1
    for (int left = from_lane_0(tile.k_blocks); left > 0; --left) {
      const Sources sources = spread(own);
      k += kBlockK;
      own = source_if(left > 1, k);
      stages.fill_by_copies([&](uint32_t stage) {
#pragma unroll 1
        for (int box = 0; box < job_.boxes; ++box) {
          copy_rows(sources, col + box * kBlockK, stage + offset + box * kBoxBytes);
        }
      });
    }
  }

  TX_DEVICE int source_if(bool is_inside, int place) const {
    return is_inside ? job_.index[place] : kZeros;
  }

  // From a source in each lane.
  TX_DEVICE static Sources spread(int own) {
    return make_fragment<kWarpSize / kRowStep>([&](int i) {
      return __shfl_sync(kAllLanes, own, lane_id() / kLanesPerRow + i * kRowStep);
    });
  }

  // A line of each of 32 rows, from `first_col` on.
  TX_DEVICE void copy_rows(const Sources& sources, int first_col, uint32_t to) const {
    const unsigned byte = lane_id() % kLanesPerRow * kVectorBytes;
    const int col = first_col + byte / 2;
    const char* const from = job_.data + 2 * int64_t{col};
    // Past the last column, no source passes.
    const unsigned limit = col < job_.cols ? static_cast<unsigned>(kZeros) : 0;
    const auto addresses = make_fragment<kWarpSize / kRowStep>(
        [&](int i) { return row_address(from, sources[i], job_.row_bytes); });
#pragma unroll
    for (int i = 0; i < kWarpSize / kRowStep; ++i) {
      // The swizzle repeats after eight rows.
      const unsigned row = lane_id() / kLanesPerRow + i % 2 * kRowStep;
      ptx::copy_vector_or_zeros(to + swizzled(row, byte) + i / 2 * 8 * kBlockKBytes, addresses[i],
                                static_cast<unsigned>(sources[i]) < limit);
    }
  }

  const GatherJob& job_;
  const BlockParams& block_;
  bool cuts_sum_;
  int half_;
};

template <Math kMath, bool kInSegments = false>
class GroupProducer : TmaProducer<kMath, kInSegments> {
  using Base = TmaProducer<kMath, kInSegments>;

 public:
  using Params = GroupProducerParams;
  using InSegments = GroupProducer<kMath, true>;

  TX_DEVICE static void prefetch(const Params& params, int warp) {
    Base::prefetch(params.tma, warp);
  }

  TX_DEVICE static bool takes_part(const Params& params, int warp) {
    return Base::takes_part(params.tma, warp);
  }

  TX_DEVICE static bool has_segments(const Params& params,
                                     int warp) requires(traits_of(kMath).bytes() == 2) {
    return Base::has_segments(params.tma, warp);
  }

  TX_DEVICE GroupProducer(const Params& params, const BlockParams& block, int warp)
      : Base(params.tma, block, warp), params_(params) {}

  template <class Callback>
  TX_DEVICE void load(const WorkTile& tile, StageWriter& stages, Callback before_loading) const {
    int k_block = 0;
#pragma unroll 1
    do {
      auto run = this->run_from(tile, k_block, tile.k_blocks);
      (this->k_major() ? run.at.x : run.at.y) += tile.k_first - tile.k_begin;
      run.at.z = (params_.cuts_sum ? tile.k_begin : tile.origin.outer) * this->job_.inner_step;
      run.at.w = 0;
      if (k_block == 0) before_loading();
      k_block += run.count;
      this->load_run(stages, run);
    } while (kInSegments && k_block < tile.k_blocks);
  }

  TX_DEVICE static bool copies(const Params& params) requires(traits_of(kMath).bytes() == 2) {
    return params.gather.index != nullptr;
  }

  TX_DEVICE static RowGatherer copier(const Params& params, const BlockParams& block, int warp) {
    return {params, block, warp - (kWarpgroupWarps - kGatherWarps)};
  }

 private:
  const Params& params_;
};

}  // namespace torch_ext::gemm::hopper
