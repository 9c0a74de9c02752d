// A consumer's accumulators as an epilogue's Values. Each step is a pass of its own over the
// registers, so one that is not taken costs nothing.
#pragma once

#include "kernels/gemm/hopper/result_mover.cuh"
#include "kernels/gemm/hopper/rounded_tile.cuh"

namespace torch_ext::gemm::hopper {

// A thread's values in one row of a tile. Four neighbouring lanes share the row.
struct RowPart {
  int row;
  // Whether the row is in the result, and this lane the first of the four.
  bool speaks_for_row;

  // Counted from the tile's first.
  TX_DEVICE static int col(int i) { return accumulator_col(i / 2 * 4 + i % 2); }

  template <class Combine>
  TX_DEVICE static float over_row(float value, Combine combine) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, 1));
    return combine(value, __shfl_xor_sync(kAllLanes, value, 2));
  }
};

template <class T, int kRows, int kCols, bool kGrouped>
class AccumulatorTile {
  using Mover = ResultMover<T, kRows, kCols, kGrouped>;

 public:
  static constexpr ConsumerShape kShape{kRows, kCols};

  TX_DEVICE AccumulatorTile(Accumulators<kRows, kCols>& registers, const ConsumerTile& tile,
                            Mover& mover)
      : registers_(registers), tile_(tile), mover_(mover) {}

  template <class Step>
  TX_DEVICE void map(Step step) {
#pragma unroll
    for (int band = 0; band < kRows / kMmaRows; ++band) registers_[band] = step(registers_[band]);
  }

  template <class Step>
  TX_DEVICE void combine_bias(Step step) {
    mover_.combine_bias(registers_, tile_, step);
  }

  template <class Step>
  TX_DEVICE void combine_c(Step step) {
    mover_.combine_c(registers_, tile_, step);
  }

  template <class Step>
  TX_DEVICE void store(bool maps, Step step) {
    mover_.store(registers_, tile_, maps, step);
  }

  // The steps below are only here, for an epilogue with its own Params.

  TX_DEVICE const ConsumerTile& tile() const { return tile_; }

  // step(part, load(row), values) changes a thread's values in each row. It loads a row ahead.
  template <class Load, class Step>
  TX_DEVICE void map_rows(Load load, Step step) {
    constexpr int kThreadRows = 2 * kRows / kMmaRows;
    const auto row = [&](int r) {
      return tile_.row + mover_.first_row(r / 2) + accumulator_row(r % 2 * 2);
    };
    const auto load_for = [&](int r) { return load(min(row(r), tile_.row_end - 1)); };
    auto next = load_for(0);
#pragma unroll
    for (int r = 0; r < kThreadRows; ++r) {
      const auto loaded = next;
      if (r + 1 < kThreadRows) next = load_for(r + 1);
      // Besides, only a step that may be skipped makes ptxas change the accumulators in place.
      if (tile_.row + mover_.first_row(r / 2) + r % 2 * 8 >= tile_.row_end) continue;
      const auto at = [&](int i) -> float& {
        return registers_[r / 2][i / 2 * 4 + r % 2 * 2 + i % 2];
      };
      auto values = make_fragment<kCols / 4>([&](int i) { return at(i); });
      step(RowPart{row(r), row(r) < tile_.row_end && lane_id() % 4 == 0}, loaded, values);
#pragma unroll
      for (int i = 0; i < kCols / 4; ++i) at(i) = values[i];
    }
  }

  // In place of `store`.
  TX_DEVICE RoundedTile<T, kRows, kCols> rounded() const {
    return {registers_, mover_.template first_strip<T>(tile_), mover_.warp()};
  }

 private:
  Accumulators<kRows, kCols>& registers_;
  const ConsumerTile& tile_;
  Mover& mover_;
};

}  // namespace torch_ext::gemm::hopper
