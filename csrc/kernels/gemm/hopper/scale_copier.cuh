// The producer warp that brings the scales of FP8 operands into the stages. It copies value by
// value, since TMA takes neither one scale for all rows nor a group's first row.
#pragma once

#include "kernels/core/stream.cuh"
#include "kernels/gemm/hopper/pipeline.cuh"

namespace torch_ext::gemm::hopper {

// A lane's accumulators lie in pairs of columns, 8 apart. In this order it reads the scales of two
// pairs at once.
TX_DEVICE unsigned place_of_column_scale(unsigned col) {
  return col / 16 * 16 + col % 8 / 2 * 4 + col / 8 % 2 * 2 + col % 2;
}

// Those that hold for all of K are only in a tile's last stage.
TX_DEVICE bool all_scales_come_last(const Fp8Params& params) {
  return params.scales[0].stride.col == 0 && params.scales[1].stride.col == 0;
}

// A lane's part of one operand's scales in one tile. Beside wgmma's traffic, a copy that waits for
// the address register of the one before takes 300 cycles, so all lie at constant offsets from one.
template <int kRows>
class TileScales {
 public:
  // `at` has the first row and k block. The places of rows from `end` on stay stale.
  TX_DEVICE TileScales(const ScaleJob& job, const TileOrigin& at, int end, unsigned place)
      : job_(job), offset_(job.stage_offset + place * sizeof(float)) {
    const int row = lane_id() * job.row_step;
    rows_left_ = min(end - at.row, job.tile_rows) - row;
    if (job.row_step > 1) rows_left_ = min(rows_left_, 1);
    first_ = job.data +
             Coord{at.outer, at.inner, (at.row + row) >> job.row_shift, at.col}.dot(job.stride) +
             (row >= kScaleBlock ? job.pair_offset : 0);
  }

  TX_DEVICE void copy(bool reads, uint32_t stage) const {
    const auto copy_each = [&](int step, bool has_source) {
#pragma unroll
      for (int i = 0; i < kRows; i += kWarpSize) {
        ptx::copy_word_if(i < rows_left_, stage + offset_ + i * sizeof(float), first_ + i * step,
                          has_source);
      }
    };
    if (!reads) return copy_each(0, false);
    job_.stride.row == 0 ? copy_each(0, true) : copy_each(1, true);
  }

  // To the lane's own place.
  TX_DEVICE void copy_zero(bool condition, uint32_t stage) const {
    ptx::copy_word_if(condition, stage + offset_, job_.data, false);
  }

  TX_DEVICE void move(int k_blocks) { first_ = advance(first_, k_blocks * job_.stride.col); }

 private:
  const ScaleJob& job_;
  unsigned offset_;
  int rows_left_;
  const float* first_;
};

// For a consumer's shape. kGrouped is the scheduler's.
template <int kRows, int kCols, bool kGrouped>
class ScaleCopier {
 public:
  TX_DEVICE explicit ScaleCopier(const BlockParams& block) : params_(block.fp8) {}

  // Lane 0 holds the tile.
  TX_DEVICE void load(const WorkTile& tile, StageWriter& stages) const {
    const int outer = from_lane_0(tile.origin.outer);
    const int inner = from_lane_0(tile.origin.inner);
    const int k_blocks = from_lane_0(tile.k_blocks);
    const int k_first = from_lane_0(tile.k_first) / (kGrouped ? kScaleBlock : 1);
    const int left_at_wrap = kGrouped ? 0 : k_first - from_lane_0(tile.k_begin);
    // Outside a group the operands read as zeros, which a NaN among the scales must not undo.
    const bool reads = !kGrouped || outer >= 0;
    const TileOrigin of_b{outer, inner, from_lane_0(tile.origin.col), k_first};
    const int col_end = from_lane_0(tile.col_end);
    const bool all_share =
        params_.shares &&
        !(reads && has_faint({outer, inner, of_b.row, k_first - left_at_wrap}, col_end, k_blocks));
    const bool are_own = params_.column_scales != ColumnScales::None && !all_share;
    TileScales<kConsumers * kRows> a(params_.scales[0],
                                     {outer, inner, from_lane_0(tile.origin.row), k_first},
                                     from_lane_0(tile.row_end), lane_id());
    TileScales<kCols> b(params_.scales[all_share ? 2 : 1], of_b, col_end,
                        are_own ? place_of_column_scale(lane_id()) : lane_id());
#pragma unroll 1
    for (int left = k_blocks - 1; left >= 0; --left) {
      const bool waits = params_.column_scales == ColumnScales::OnceForAllK && left > 0;
      stages.fill_by_copies([&](uint32_t stage) {
        if (left > 0 && all_scales_come_last(params_)) return;
        a.copy(reads, stage);
        if (!waits) b.copy(reads, stage);
        if (all_share) b.copy_zero(lane_id() == kSharedMark, stage);
      });
      const int step = left == left_at_wrap ? 1 - k_blocks : 1;
      a.move(step);
      b.move(step);
    }
  }

 private:
  // Whether any of b's scales is negative, in so many k blocks from `at` on. Nearly all tiles have
  // none, and then take the loop for scales by blocks, which is 7% faster.
  TX_DEVICE bool has_faint(const TileOrigin& at, int col_end, int k_blocks) const {
    constexpr int kStep = kCols % kScaleBlock == 0 ? kScaleBlock : kSharedScaleCols;
    const ScaleJob& job = params_.scales[1];
    const float* first = job.data + Coord{at.outer, at.inner, at.row, at.col}.dot(job.stride);
    int signs = 0;
#pragma unroll 2
    for (int k = lane_id(); k < k_blocks; k += kWarpSize) {
#pragma unroll
      for (int col = 0; col < kCols; col += kStep) {
        if (at.row + col < col_end) signs |= __float_as_int(first[k * job.stride.col + col]);
      }
    }
    return __any_sync(kAllLanes, signs < 0);
  }

  const Fp8Params& params_;
};

}  // namespace torch_ext::gemm::hopper
