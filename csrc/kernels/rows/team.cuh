// The threads that share a row. They hold it in registers where they can, and else read it again
// for each pass. A block's teams stay, and take rows that are a grid apart.
#pragma once

#include <bit>

#include "kernels/core/launch.cuh"
#include "kernels/rows/chunk.cuh"

namespace torch_ext::rows {

inline constexpr int kMaxTeam = 512;
inline constexpr int kHeldChunks = 2;
inline constexpr int kMaxHeldCols = kMaxTeam * kHeldChunks * kChunk;

struct Teams {
  int64_t rows, cols;
  // Of a team, which the width alone decides, and the teams of a block.
  int size, per_block;
  int blocks;

  Teams(int64_t row_count, int64_t col_count, int threads_per_sm, const Context& context)
      : rows(row_count), cols(col_count) {
    const auto wanted =
        static_cast<unsigned>(std::min<int64_t>(ceil_div(cols, kHeldChunks * kChunk), kMaxTeam));
    size = wanted <= kWarpSize ? std::bit_ceil(wanted) : round_up(int(wanted), kWarpSize);
    per_block = std::max(kMaxTeam / 2 / size, 1);
    blocks = std::min<int64_t>(ceil_div(rows, per_block),
                               context.sm_count() * (threads_per_sm / threads()));
  }

  int threads() const { return size * per_block; }
  TX_HOST_DEVICE int count() const { return blocks * per_block; }
};

// One of a thread's chunks.
struct Place {
  // Among those that it holds.
  int index;
  int64_t col;
  // Of the values that lie in the matrix.
  int count;
};

template <Access kAccess>
class Team {
  using Piece = Chunk<kAccess>;

 public:
  static constexpr bool kHolds = Piece::kIsWhole;
  using Compute = typename Piece::Compute;
  using Values = typename Piece::Values;

  TX_DEVICE explicit Team(const Teams& teams)
      : teams_(teams),
        in_block_(threadIdx.x / teams.size),
        lane_(threadIdx.x - in_block_ * teams.size),
        share_(1 / Compute(teams.cols)) {}

  TX_DEVICE int in_block() const { return in_block_; }
  TX_DEVICE int number() const { return blockIdx.x * teams_.per_block + in_block_; }
  TX_DEVICE int64_t row() const { return row_; }
  TX_DEVICE bool leads_row() const { return lane_ == 0 && row_ < teams_.rows; }

  // All teams of a block take every turn, for the barriers' sake. Past the last row, no chunk has
  // any values.
  template <class Visit>
  TX_DEVICE void for_each_row(Visit visit) {
#pragma unroll 1
    for (row_ = number(); row_ - in_block_ < teams_.rows; row_ += teams_.count()) visit();
    row_ = 0;
  }

  // Calls visit(place) for those that have values.
  template <class Visit>
  TX_DEVICE void for_each_chunk(Visit visit) const {
    if constexpr (kHolds) {
#pragma unroll
      for (int i = 0; i < kHeldChunks; ++i) {
        if (const Place at = place(i); at.count > 0) visit(Place{i, at.col, kChunk});
      }
    } else {
#pragma unroll 1
      for (int64_t i = 0; place(i).count > 0; ++i) visit(place(i));
    }
  }

  // A function like `compute`, which a team that holds its row runs now, and only once.
  template <class Function>
  TX_DEVICE auto keep(Function compute) const {
    if constexpr (kHolds) {
      const auto held = make_fragment<kHeldChunks>([&](int i) { return compute(place(i)); });
      return [held](const Place& at) { return held[at.index]; };
    } else {
      return compute;
    }
  }

  // A function from a place to this row's values. The team's next row is fetched into L2.
  TX_DEVICE auto read(const MatrixView& matrix) const {
    const MatrixView own = Piece::from_row(matrix, {.row = row_});
    const bool is_given = bool{matrix};
    const auto chunks = keep([own, is_given](const Place& at) {
      return Piece::load(own, at.col, is_given ? at.count : 0);
    });
    if constexpr (kHolds) {
      const int col = lane_ * kHeldChunks * kChunk;
      const int left = static_cast<int>(teams_.cols) - col;
      if (is_given && left > 0 && row_ + teams_.count() < teams_.rows) {
        Piece::prefetch_pair(Piece::from_row(own, {.row = teams_.count()}), col, left > kChunk);
      }
    }
    return [&matrix, chunks](const Place& at) { return chunks(at).values(matrix); };
  }

  // The same for a vector of any type and stride that all rows share, before the first of them.
  TX_DEVICE auto read_shared(const MatrixView& vector, Compute offset) const {
    return keep([&vector, offset](const Place& at) {
      Values x{};
      if (vector && at.count > 0) x = load_as<Compute, kChunk>(vector, {.col = at.col}, at.count);
      return make_fragment<kChunk>([&](int i) { return x[i] + offset; });
    });
  }

  TX_DEVICE void write(const MatrixView& matrix, const Place& at, const Values& x) const {
    if (!matrix) return;
    Piece::rounded(matrix, x).store(Piece::from_row(matrix, {.row = row_}), at.col, at.count);
  }

  // By all threads of the block: their teams' totals.
  template <int kCount>
  TX_DEVICE Fragment<Compute, kCount> totals(Fragment<Compute, kCount> sums) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      if (distance >= teams_.size) break;
      sums = add(sums, make_fragment<kCount>(
                           [&](int i) { return __shfl_xor_sync(kAllLanes, sums[i], distance); }));
    }
    if (teams_.size > kWarpSize) {
      // A barrier lies between one buffer's reads and its next writes.
      __shared__ Fragment<Compute, kCount> of_warp[2][kMaxTeam / kWarpSize];
      buffer_ ^= 1;
      if (lane_id() == 0) of_warp[buffer_][threadIdx.x / kWarpSize] = sums;
      __syncthreads();
      const int warps = teams_.size / kWarpSize;
      const auto* first = of_warp[buffer_] + in_block_ * warps;
      sums = first[0];
#pragma unroll 2
      for (int warp = 1; warp < warps; ++warp) sums = add(sums, first[warp]);
    }
    return sums;
  }

  // Those over the row's length, with a rounding more than a division has.
  template <int kCount>
  TX_DEVICE Fragment<Compute, kCount> means(const Fragment<Compute, kCount>& sums) {
    const auto all = totals(sums);
    return make_fragment<kCount>([&](int i) { return multiply(all[i], share_); });
  }

 private:
  TX_DEVICE Place place(int64_t i) const {
    if constexpr (kHolds) {
      const int col = (static_cast<int>(i) * teams_.size + lane_) * kChunk;
      const bool is_inside = row_ < teams_.rows && col < static_cast<int>(teams_.cols);
      return {static_cast<int>(i), col, is_inside ? kChunk : 0};
    } else {
      const int64_t col = (i * teams_.size + lane_) * kChunk;
      const int64_t left = row_ < teams_.rows ? teams_.cols - col : 0;
      return {0, col, static_cast<int>(min(left, int64_t{kChunk}))};
    }
  }

  const Teams& teams_;
  int in_block_, lane_;
  Compute share_;
  int64_t row_ = 0;
  int buffer_ = 0;
};

}  // namespace torch_ext::rows
