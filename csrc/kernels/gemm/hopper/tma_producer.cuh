// The producer for operands with aligned rows: TMA loads, shared within the cluster.
#pragma once

#include "kernels/core/ptx/copy.cuh"
#include "kernels/gemm/hopper/pipeline.cuh"

namespace torch_ext::gemm::hopper {

// Runs a warp's LoadJob in one thread. An operand of 16 bits may come in segments. Past a segment's
// end, in either direction, TMA fills in zeros.
template <Math kMath, bool kInSegments = false>
class TmaProducer {
  static constexpr int kBlockK = block_k(kMath);

 public:
  using Params = TmaParams;
  using InSegments = TmaProducer<kMath, true>;

  TX_DEVICE static void prefetch(const TmaParams& params, int warp) {
    if (warp < kWarpgroupWarps && takes_part(params, warp)) {
      ptx::prefetch_tensor_map(params.maps[params.jobs[warp].is_of_b]);
    }
  }

  TX_DEVICE static bool takes_part(const TmaParams& params, int warp) {
    return params.jobs[warp].boxes > 0;
  }

  TX_DEVICE static bool has_segments(const TmaParams& params,
                                     int warp) requires(traits_of(kMath).bytes() == 2) {
    return params.jobs[warp].maps > 1;
  }

  TX_DEVICE TmaProducer(const TmaParams& params, const BlockParams& block, int warp)
      : job_(params.jobs[warp]),
        map_(in_register(&params.maps[job_.is_of_b])),
        tables_(params.segments) {
    const int rank = block.cluster.rank_of(blockIdx.x);
    const unsigned multicast = job_.multicast_by_rank >> 8 * rank;
    receivers_ = (multicast & 0xf) << (block.launched_rank(blockIdx.x) - rank);
    part_ = (multicast >> 4 & 0xf) * job_.multicast_rows;
    offset_ = job_.stage_offset + part_ * kBlockKBytes;
#pragma unroll 1
    for (int i = 1; kInSegments && i < job_.maps; ++i) ptx::prefetch_tensor_map(map_[2 * i]);
  }

  template <class Callback>
  TX_DEVICE void load(const WorkTile& tile, StageWriter& stages, Callback before_loading) const {
    int k_block = tile.k_first;
#pragma unroll 1
    do {
      Run run = run_from(tile, k_block, k_block < tile.k_first ? tile.k_first : tile.k_end());
      if (k_block == tile.k_first) before_loading();
      k_block += run.count;
      load_run(stages, run);
      if (k_block == tile.k_end()) k_block = tile.k_begin;
    } while (k_block != tile.k_first);
  }

 protected:
  // Some k blocks of one segment of K.
  struct Run {
    ptx::BoxCorner at;
    int count;
    // Of the first box and of the others, counted from the operand's first.
    int maps[2] = {};
    // From one box to the next.
    int row_step = kBlockK;
  };

  TX_DEVICE Run run_from(const WorkTile& tile, int k_block, int end) const {
    const int origin = job_.is_of_b != 0 ? tile.origin.col : tile.origin.row;
    int row = origin + job_.first_row;
    Run run{.count = end - k_block};
    if constexpr (kInSegments) {
      const SegmentTable& table = tables_[job_.is_of_b];
      const int along_k = last_reached(table.k_blocks, k_block);
      run.count = min(table.k_blocks[along_k + 1], end) - k_block;
      k_block -= table.k_blocks[along_k];
      int first = job_.first_row > 0 ? 1 : 0;
      int second = 1;
      if (table.is_paired) {
        row = origin / 2;
        run.row_step = 0;
      } else {
        // A job whose boxes may lie in several segments has at most two.
        first = last_reached(table.rows, row);
        second = last_reached(table.rows, row + kBlockK);
        row -= table.rows[first];
        run.row_step -= table.rows[second] - table.rows[first];
      }
      run.maps[0] = 2 * (along_k * table.across + first);
      run.maps[1] = 2 * (along_k * table.across + second);
    }
    run.at = {k_major() ? k_block * kBlockK : row, (k_major() ? row : k_block * kBlockK) + part_,
              tile.origin.inner * job_.inner_step, tile.origin.outer * job_.outer_step};
    return run;
  }

  // It has at least one.
  TX_DEVICE void load_run(StageWriter& stages, Run run) const {
#pragma unroll 1
    do {
      load_stage(stages, run);
      stages.advance();
      run.at.x += job_.x_step;
      run.at.y += job_.y_step;
    } while (--run.count > 0);
  }

  TX_DEVICE void load_box(uint32_t to, const CUtensorMap& map, ptx::BoxCorner at,
                          ptx::Mbarrier full) const {
    if (job_.multicast_rows != 0) {
      ptx::tma_multicast(to, map, at, full, receivers_);
    } else {
      ptx::tma_load(to, map, at, full);
    }
  }

  TX_DEVICE bool k_major() const { return job_.x_step != 0; }

  const LoadJob job_;
  const CUtensorMap* map_;
  const SegmentTable* tables_;
  int part_;
  int offset_;
  uint16_t receivers_;

 private:
  TX_DEVICE static int last_reached(const int* starts, int position) {
    int segment = 0;
#pragma unroll
    for (int i = 1; i < kMaxSegments; ++i) segment += position >= starts[i] ? 1 : 0;
    return segment;
  }

  // The shuffle stops the compiler from deriving the address again for every box.
  TX_DEVICE static const CUtensorMap* in_register(const CUtensorMap* map) {
    return reinterpret_cast<const CUtensorMap*>(
        __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(map), 0));
  }

  TX_DEVICE void load_stage(const StageWriter& stages, const Run& run) const {
    const ptx::Mbarrier full = stages.acquire(job_.bytes);
    const uint32_t to = stages.address() + offset_;
    load_box(to, map_[run.maps[0]], run.at, full);
#pragma unroll 1
    for (int box = 1; box < job_.boxes; ++box) {
      ptx::BoxCorner at = run.at;
      const bool moves_down = kInSegments && k_major();
      at.x += moves_down ? 0 : box * run.row_step;
      at.y += moves_down ? run.row_step : 0;
      const int box_bytes = kInSegments ? job_.box_bytes : kBlockK * kBlockKBytes;
      load_box(to + box * box_bytes, map_[run.maps[1]], at, full);
    }
  }
};

// Of FP8 kernels, only those of a gated layer pay for segments.
struct PairedFp8Producer : TmaProducer<Math::Fp8> {
  using TmaProducer::TmaProducer;

  TX_DEVICE static bool has_segments(const TmaParams& params, int warp) {
    return params.jobs[warp].maps > 1;
  }
};

}  // namespace torch_ext::gemm::hopper
