// The rows that a warp takes at once, where each lane has a vector of each part.
#pragma once

#include <cuda/std/tuple>

#include "kernels/epilogues/operations.cuh"

namespace torch_ext::epilogues {

template <int kSize, int kLanes>
class Strip {
  static constexpr int kRowStep = kWarpSize / kLanes;

 public:
  static constexpr int kParts = std::min(kPassParts, kStripRows / kRowStep);
  static constexpr int kRows = kParts * kRowStep, kCols = kSize * kLanes;

  // Without vectors the lanes take columns in turn, which suits any alignment and step.
  TX_DEVICE Strip(int row, int col, int row_end, int cols, unsigned lane, bool by_vector = true)
      : first_{row + own_row(lane, 0),
               col + static_cast<int>(lane % kLanes) * (by_vector ? kSize : 1),
               by_vector ? 1 : kLanes,
               row_end,
               cols,
               lane} {}

  // Two rows that a quarter of the warp reads from shared memory must differ in their banks.
  TX_DEVICE static int own_row(unsigned lane, int part) {
    const unsigned row = lane / kLanes;
    return part * kRowStep + (kLanes == 4 ? row % 2 * 4 + row / 2 : row);
  }

  TX_DEVICE Part<kSize, kLanes> operator[](int i) const {
    auto part = first_;
    part.row += i * kRowStep;
    part.is_first = i == 0;
    part.is_last = i == kParts - 1;
    return part;
  }

  template <class... Inputs>
  TX_DEVICE auto load(const Inputs&... inputs) const {
    return make_fragment<kParts>(
        [&](int i) { return cuda::std::make_tuple(inputs.load((*this)[i])...); });
  }

 private:
  Part<kSize, kLanes> first_;
};

// step(part, each of x, each input's values).
template <class Step, class P, class X, int kFactors, class Loaded>
TX_DEVICE void run_part(Step& step, const P& part, Fragment<X, kFactors>& x, const Loaded& loaded) {
  cuda::std::apply(
      [&](const auto&... inputs) {
        if constexpr (kFactors == 1) {
          step(part, x[0], opened(inputs)...);
        } else {
          step(part, x[0], x[1], opened(inputs)...);
        }
      },
      loaded);
}

}  // namespace torch_ext::epilogues
