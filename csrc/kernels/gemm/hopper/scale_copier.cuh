// The producer warp that brings the scales of FP8 operands into the stages. It copies value by
// value, since TMA would take neither their strides nor a group's first row.
#pragma once

#include "kernels/core/stream.cuh"
#include "kernels/gemm/hopper/pipeline.cuh"

namespace torch_ext::gemm::hopper {

// A lane's accumulators lie in pairs of columns, 8 apart. In this order it reads the scales of two
// pairs at once.
TX_DEVICE unsigned place_of_column_scale(unsigned col) {
  return col / 16 * 16 + col % 8 / 2 * 4 + col / 8 % 2 * 2 + col % 2;
}

// kGrouped is the scheduler's.
template <bool kGrouped>
class ScaleCopier {
 public:
  TX_DEVICE explicit ScaleCopier(const Fp8Params& params) : params_(params) {}

  // Lane 0 holds the tile.
  TX_DEVICE void load(const WorkTile& tile, StageWriter& stages) const {
    const int outer = from_lane_0(tile.origin.outer);
    const int inner = from_lane_0(tile.origin.inner);
    const auto side = [&](const ScaleJob& job, int first, int end) {
      return Side{job.data + outer * job.outer_stride + inner * job.inner_stride,
                  from_lane_0(first) + lane_id() * job.row_step, from_lane_0(end) - 1};
    };
    const Side a = side(params_.scales[0], tile.origin.row, tile.row_end);
    const Side b = side(params_.scales[1], tile.origin.col, tile.col_end);
    // Outside a group the operands read as zeros, which a NaN among the scales must not undo.
    const bool reads = !kGrouped || outer >= 0;
    const int k_blocks = from_lane_0(tile.k_blocks);
    const int k_end = from_lane_0(tile.k_end());
    int k_block = from_lane_0(tile.k_first) / (kGrouped ? kScaleBlock : 1);
#pragma unroll 1
    for (int left = k_blocks; left > 0; --left) {
      stages.fill_by_copies([&](uint32_t stage) {
        copy(params_.scales[0], a, k_block, reads, stage, lane_id());
        if (params_.column_scales == ColumnScales::OnceForAllK && left > 1) return;
        const bool are_own = params_.column_scales != ColumnScales::None;
        copy(params_.scales[1], b, k_block, reads, stage,
             are_own ? place_of_column_scale(lane_id()) : lane_id());
      });
      if (++k_block == k_end && !kGrouped) k_block -= k_blocks;
    }
  }

 private:
  struct Side {
    const float* matrix;
    // The lane's first, and the operand's last, which stands in for those past the edge.
    int row, last_row;
  };

  TX_DEVICE static void copy(const ScaleJob& job, const Side& side, int k_block, bool reads,
                             uint32_t stage, unsigned place) {
    const float* const column = side.matrix + k_block * job.k_stride;
    const uint32_t to = stage + job.stage_offset + place * sizeof(float);
#pragma unroll 1
    for (int first = 0; first < job.count; first += 2 * kWarpSize) {
#pragma unroll
      for (int i = first; i < first + 2 * kWarpSize; i += kWarpSize) {
        const int row = min(side.row + i, side.last_row) >> job.row_shift;
        if (i + lane_id() < job.count) {
          ptx::copy_word_or_zero(to + i * sizeof(float), row_address(column, row, job.row_bytes),
                                 reads);
        }
      }
    }
  }

  const Fp8Params& params_;
};

}  // namespace torch_ext::gemm::hopper
