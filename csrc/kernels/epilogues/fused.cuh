// Runs an epilogue inside the Hopper kernel, on a consumer's accumulators.
#pragma once

#include "kernels/core/epilogue.cuh"
#include "kernels/epilogues/strip.cuh"
#include "kernels/gemm/hopper/accumulator_tile.cuh"

namespace torch_ext::epilogues {

namespace hopper = gemm::hopper;

// The sums stay where wgmma left them. Four lanes share a row, and a span is the tile's width.
template <class Sums>
class SumValues {
  static constexpr int kCols = Sums::kShape.cols;
  static constexpr int kParts = 2 * Sums::kShape.rows / gemm::kMmaRows;
  using RowPart = Part<kCols / 4, 4, 2>;

 public:
  static constexpr bool kIsPass = false;

  TX_DEVICE SumValues(Sums& sums, int row_end, int cols)
      : sums_(sums), row_end_(row_end), cols_(cols) {}

  // The inputs are loaded a row ahead.
  template <class Step, class... Inputs>
  TX_DEVICE void each_part(Step step, const Inputs&... inputs) {
    const auto load = [&](int r) { return cuda::std::make_tuple(inputs.load(part(r))...); };
    auto next = load(0);
#pragma unroll
    for (int r = 0; r < kParts; ++r) {
      const auto loaded = next;
      if (r + 1 < kParts) next = load(r + 1);
      // Besides, only a step that may be skipped makes ptxas change the accumulators in place.
      if (first_row(r) >= row_end_) continue;
      const auto at = [&](int i) -> float& {
        return sums_.registers()[r / 2][i / 2 * 4 + r % 2 * 2 + i % 2];
      };
      Fragment<Fragment<float, RowPart::kSize>, 1> x{
          make_fragment<RowPart::kSize>([&](int i) { return at(i); })};
      run_part(step, part(r), x, loaded);
#pragma unroll
      for (int i = 0; i < RowPart::kSize; ++i) at(i) = x[0][i];
    }
  }

 private:
  TX_DEVICE int first_row(int r) const {
    return sums_.tile().row + sums_.mover().first_row(r / 2) + r % 2 * 8;
  }

  TX_DEVICE RowPart part(int r) const {
    return {first_row(r) + hopper::accumulator_row(0),
            sums_.tile().col + hopper::accumulator_col(0),
            8,
            row_end_,
            cols_,
            static_cast<unsigned>(lane_id())};
  }

  Sums& sums_;
  int row_end_, cols_;
};

// The sums are rounded, and then turned through the staging buffers so that each lane holds whole
// vectors. All other tiles then move between registers and global memory directly.
//
// Of two factors, each has half of the accumulators' columns, and half of each staged line.
template <class T, class E, class Sums>
class RoundedValues {
  static constexpr int kFactors = E::kTraits.factors;
  static constexpr int kCols = Sums::kShape.cols;
  using Staged = hopper::Strip<T>;
  using Cursor = hopper::StripCursor<T, Sums::kShape.rows, kCols>;
  using Rows = Strip<kVectorSize<T>, Staged::kCols / kVectorSize<T> / kFactors>;
  static constexpr int kStrips = Cursor::kBands * Cursor::kPerBand;
  static_assert(kCols % Staged::kCols == 0);

 public:
  static constexpr bool kIsPass = false;

  TX_DEVICE RoundedValues(const Sums& sums, const Placement& placement, int row_end)
      : sums_(sums), placement_(placement), row_end_(row_end) {
    pairs_ = make_fragment<Cursor::kBands * kCols / 4>([&](int i) {
      const auto& band = sums.registers()[2 * i / (kCols / 2)];
      return pack_pair<T>(band[2 * i % (kCols / 2)], band[2 * i % (kCols / 2) + 1]);
    });
  }

  // The inputs are loaded a strip ahead.
  template <class Step, class... Inputs>
  TX_DEVICE void each_part(Step step, const Inputs&... inputs) const {
    // With the larger tile's fewer stages, the burst would hold up the operands.
    if constexpr (!Sums::kShape.fills_registers()) (prefetch(inputs), ...);
    // What follows from it would otherwise be computed once, and hold registers in the main loop.
    const unsigned lane = opaque(lane_id());
    Cursor cursor = sums_.mover().template first_strip<T>(sums_.tile());
    if (!cursor) return;
    const auto strip_at_cursor = [&] {
      return Rows(cursor.row, static_cast<unsigned>(cursor.col()) / kFactors, row_end_,
                  placement_.cols, lane);
    };
    Rows next = strip_at_cursor();
    auto next_loaded = next.load(inputs...);
#pragma unroll 1
    for (unsigned sequence = 0; cursor; ++sequence) {
      const Staged staged(sums_.mover().warp(), sequence);
      write(staged, cursor.band * Cursor::kPerBand + cursor.strip, lane);
      __syncwarp();
      const Rows strip = next;
      const auto loaded = next_loaded;
      cursor.advance();
      next = strip_at_cursor();
      if (cursor) next_loaded = next.load(inputs...);
      run(step, strip, read(staged, lane), loaded);
    }
    __syncwarp();
  }

 private:
  TX_DEVICE void write(const Staged& staged, int index, int lane) const {
    constexpr int kSquares = Staged::kSquares / kFactors;
    with_constant<0, kStrips>(index, [&](auto constant) {
#pragma unroll
      for (int square = 0; square < Staged::kSquares; ++square) {
        const int col = square / kSquares * (kCols / kFactors) +
                        constant % Cursor::kPerBand * Rows::kCols +
                        square % kSquares * hopper::kSquareCols;
        const int i = (constant / Cursor::kPerBand * kCols + col) / 4;
        staged.write_pairs(square, {pairs_[i], pairs_[i + 1], pairs_[i + 2], pairs_[i + 3]}, lane);
      }
      // Keeps the branches apart: merged, they would copy the registers first.
      asm volatile("// strip %0" ::"n"(int{constant}));
    });
  }

  TX_DEVICE static auto read(const Staged& staged, unsigned lane) {
    const int col = lane * kVectorSize<T> % Rows::kCols;
    return make_fragment<Rows::kParts>([&](int i) {
      return make_fragment<kFactors>([&](int factor) {
        return staged.read_vector(Rows::own_row(lane, i), factor * Rows::kCols + col);
      });
    });
  }

  TX_DEVICE void run(auto& step, const Rows& strip, const auto& products,
                     const auto& loaded) const {
#pragma unroll
    for (int i = 0; i < Rows::kParts; ++i) {
      auto x = make_fragment<kFactors>([&](int factor) {
        if constexpr (E::kTraits.is_layer) {
          TileOut<T>{placement_.factors[factor]}.store_vector(strip[i], products[i][factor]);
        }
        return widen(products[i][factor]);
      });
      run_part(step, strip[i], x, loaded[i]);
    }
  }

  TX_DEVICE void prefetch(const auto& /*vector*/) const {}

  // Each of the consumer's threads takes a row.
  TX_DEVICE void prefetch(const TileIn<T>& input) const {
    // What L2 fetches at a time.
    constexpr int kStep = 64 / sizeof(T);
    const hopper::ConsumerTile& tile = sums_.tile();
    const int in_tile = threadIdx.x % hopper::kWarpgroupSize;
    const int first = static_cast<unsigned>(tile.col) / kFactors;
    if (in_tile >= Sums::kShape.rows || tile.row + in_tile >= row_end_) return;
    const T* row = input.address(tile.row + in_tile, first);
#pragma unroll
    for (int col = 0; col < kCols / kFactors; col += kStep) {
      if (first + col < placement_.cols) prefetch_to_l2(row + col);
    }
  }

  const Sums& sums_;
  const Placement& placement_;
  int row_end_;
  Fragment<uint32_t, Cursor::kBands * kCols / 4> pairs_;
};

// The kernel's policy.
template <class T, class E>
class Fused {
 public:
  using Params = epilogues::Params<E>;
  static constexpr int kFactors = E::kTraits.factors;

  TX_DEVICE Fused(const Output& output, const Params& params) : output_(output), params_(params) {}

  TX_DEVICE bool reads_c() const { return false; }

  template <Values Sums>
  TX_DEVICE void operator()(Sums& sums) const {
    if (E::kTraits.is_layer && output_.bias) {
      sums.combine_bias([](const auto& x, const auto& bias) { return add(x, bias); });
    }
    const Placement& placement = params_.placement;
    // A parameter takes no register.
    const int row_end = Sums::kIsGrouped ? sums.tile().row_end : placement.rows;
    if constexpr (E::kTraits.rounds) {
      RoundedValues<T, E, Sums> values(sums, placement, row_end);
      params_.epilogue(values);
    } else {
      SumValues<Sums> values(sums, row_end, placement.cols);
      params_.epilogue(values);
      if (output_.out) sums.store(false, AnyStep{});
    }
  }

 private:
  const Output& output_;
  const Params& params_;
};

}  // namespace torch_ext::epilogues
