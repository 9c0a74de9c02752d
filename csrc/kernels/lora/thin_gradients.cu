// One pass over a layer's gradient for both thin products of its adapter, which are bound by
// memory.
//
// A block takes a band of columns and a slice of the rows. Each warp streams its own line of every
// row, and multiplies it as it lies and transposed. The first sums run along the row, so the warps
// add theirs up after each step. A second launch adds up the bands and the slices, in a fixed
// order.
#include "kernels/core/launch.cuh"
#include "kernels/core/ptx/copy.cuh"
#include "kernels/core/ptx/mma.cuh"
#include "kernels/core/stream.cuh"
#include "kernels/lora/lora.h"

namespace torch_ext::lora {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
// The sides of a square that one ldmatrix loads, and of a matrix within it.
constexpr int kSquare = 16, kMatrix = 8;
constexpr int kWarpCols = kLineBytes / 2, kBandCols = kWarps * kWarpCols;
constexpr int kStepRows = 32;
constexpr int kStages = 3;
constexpr int kSquareRowBytes = kSquare * kLineBytes, kWarpBytes = kStepRows * kLineBytes;
constexpr int kStageBytes = kWarps * kWarpBytes, kSharedBytes = kStages * kStageBytes;
constexpr int kSmallRank = 16;

using Pair = Fragment<uint32_t, 2>;
using Sums = Fragment<float, 4>;

constexpr int blocks_per_sm(int rank) { return rank <= kSmallRank ? 2 : 1; }

struct PassParams {
  ThinLayer layers[kMostAdapters];
  int band_ends[kMostAdapters];
  int bands;
  int64_t rows, slice_rows;
  // [bands, rows, kRank] and [slices, bands * kBandCols, kRank].
  float *thin_partials, *b_partials;
};

// Goes down a thin operand, 16 rows at a time. Rows past its end are zeros. A group of columns past
// its rank repeats the last, and feeds no sum that is stored.
template <int kGroups>
class ThinReader {
 public:
  TX_DEVICE ThinReader(const MatrixView& x, int64_t first, int rows, int rank)
      : next_(reinterpret_cast<const uint32_t*>(x.address({.row = first + lane_id() / 4})) +
              lane_id() % 4),
        step_(opaque(static_cast<int>(x.stride.row) * kMatrix / 2)),
        left_(rows - lane_id() / 4),
        last_word_((rank - 1) / kMatrix * 4) {}

  // Its matrices, as they lie.
  TX_DEVICE Fragment<Pair, kGroups> read() {
    Fragment<Pair, kGroups> x;
#pragma unroll
    for (int half = 0; half < 2; ++half, next_ += step_, left_ -= kMatrix) {
#pragma unroll
      for (int i = 0; i < kGroups; ++i) x[i][half] = left_ > 0 ? next_[min(4 * i, last_word_)] : 0U;
    }
    return x;
  }

 private:
  const uint32_t* next_;
  int step_, left_, last_word_;
};

TX_DEVICE unsigned place_of(unsigned row, unsigned vector) {
  return row * kLineBytes + (vector ^ row % kMatrix) * kVectorBytes;
}

// Goes down a warp's line of the gradient's rows, a step at a time.
class GradientLoader {
  static constexpr int kLanesPerRow = kLineBytes / kVectorBytes;
  static constexpr int kRowStep = kWarpSize / kLanesPerRow;

 public:
  TX_DEVICE GradientLoader(const MatrixView& x, const Coord& corner, int rows, int cols)
      : row_(lane_id() / kLanesPerRow),
        vector_(lane_id() % kLanesPerRow),
        next_(x.address({.row = corner.row + row_, .col = corner.col + vector_ * kMatrix})),
        step_(x.stride.row * kRowStep * 2),
        left_(vector_ * kMatrix < cols ? rows - row_ : 0) {}

  TX_DEVICE void start(uint32_t to) {
#pragma unroll
    for (int i = 0; i < kStepRows; i += kRowStep, next_ = advance(next_, step_)) {
      const unsigned place =
          place_of(row_ + i % kMatrix, vector_) + i / kMatrix * kMatrix * kLineBytes;
      ptx::copy_vector_or_zeros(to + place, next_, i < left_);
    }
    ptx::commit_copies();
    left_ -= kStepRows;
  }

 private:
  int row_, vector_;
  const char* next_;
  int64_t step_;
  int left_;
};

// mma wants neighbours along the sum in one register.
template <int kGroups>
TX_DEVICE Fragment<Pair, kGroups> as_second_factor(const Fragment<Pair, kGroups>& x) {
  return make_fragment<kGroups>([&](int group) {
    return Pair{ptx::transposed(x[group][0]), ptx::transposed(x[group][1])};
  });
}

// One mma's result, in a matrix that has so many rows from that corner on.
template <int kRank>
TX_DEVICE void store_sums(float* corner, int rows, const Sums& x) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = half * kMatrix + lane_id() / 4;
    if (row >= rows) continue;
    store_vector(corner + row * kRank + lane_id() % 4 * 2,
                 Fragment<float, 2>{x[2 * half], x[2 * half + 1]});
  }
}

template <class T, int kRank>
__global__ void __launch_bounds__(kThreads, blocks_per_sm(kRank))
    thin_gradients_kernel(const __grid_constant__ PassParams params) {
  constexpr int kGroups = kRank / kMatrix;
  constexpr int kAcross = kWarpCols / kSquare, kDown = kStepRows / kSquare;
  constexpr int kGroupBytes = kWarpSize * sizeof(Sums);
  static_assert(kGroups * kGroupBytes <= kSquareRowBytes && kDown * kGroups <= kWarps);
  extern __shared__ __align__(kLineBytes) char stages[];
  const auto first_stage = static_cast<uint32_t>(__cvta_generic_to_shared(stages));

  const int warp = threadIdx.x / kWarpSize, lane = lane_id();
  const int band = blockIdx.x % params.bands, slice = blockIdx.x / params.bands;
  int index = 0;
  while (band >= params.band_ends[index]) ++index;
  const ThinLayer& layer = params.layers[index];
  const int64_t col =
      int64_t{band - (index > 0 ? params.band_ends[index - 1] : 0)} * kBandCols + warp * kWarpCols;
  const int64_t begin = slice * params.slice_rows;
  const auto rows = static_cast<int>(min(params.slice_rows, params.rows - begin));
  const auto cols = static_cast<int>(min(layer.cols - col, int64_t{kWarpCols}));
  GradientLoader loader(layer.grad, {.row = begin, .col = col}, rows, cols);
  ThinReader<kGroups> of_thin(layer.thin, begin, rows, layer.rank);
  ThinReader<kGroups> of_b(layer.b, col, cols, layer.rank);
  // The warp adds up these of each step's sums, if there are so many.
  const int own_square = warp / kGroups, own_group = warp % kGroups;
  float* totals = params.thin_partials +
                  (band * params.rows + begin + own_square * kSquare) * kRank + own_group * kMatrix;

  wait_for_previous_kernel();
  for (int stage = 0; stage < kStages - 1; ++stage) {
    loader.start(first_stage + stage * kStageBytes + warp * kWarpBytes);
  }
  auto next_thin = make_fragment<kDown>([&](int) { return of_thin.read(); });
  auto b = make_fragment<kAcross>([&](int) { return of_b.read(); });
  b = make_fragment<kAcross>([&](int j) { return as_second_factor(b[j]); });
  Fragment<Fragment<Sums, kGroups>, kAcross> b_sums{};

  int stage = 0;
#pragma unroll 1
  for (int left = rows; left > 0; left -= kStepRows, totals += kStepRows * kRank) {
    const auto thin = make_fragment<kDown>([&](int i) { return as_second_factor(next_thin[i]); });
    next_thin = make_fragment<kDown>([&](int) { return of_thin.read(); });
    ptx::wait_for_copies<kStages - 2>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
      const int own = stage * kStageBytes + warp * kWarpBytes + i * kSquareRowBytes;
      Fragment<Sums, kGroups> sums{};
#pragma unroll
      for (int j = 0; j < kAcross; ++j) {
        const uint32_t row = first_stage + own + place_of(lane % kSquare, 2 * j + lane / kSquare);
        uint32_t x[4], turned[4];
        ptx::load_matrices(row, x);
        ptx::load_transposed_matrices(row, turned);
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          ptx::mma<T>(sums[group], Pair{x[0], x[2]}, Pair{x[1], x[3]}, b[j][group]);
          ptx::mma<T>(b_sums[j][group], Pair{turned[0], turned[1]}, Pair{turned[2], turned[3]},
                      thin[i][group]);
        }
      }
      // The sums take the place of the rows that they came from.
      __syncwarp();
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        store_vector(reinterpret_cast<float*>(stages + own + group * kGroupBytes) + 4 * lane,
                     sums[group]);
      }
    }
    // Past it, no warp reads the sums of the step before.
    __syncthreads();
    loader.start(first_stage + (stage > 0 ? stage - 1 : kStages - 1) * kStageBytes +
                 warp * kWarpBytes);
    const uint32_t parts = first_stage + stage * kStageBytes + own_square * kSquareRowBytes +
                           own_group * kGroupBytes + lane * sizeof(Sums);
    stage = stage + 1 < kStages ? stage + 1 : 0;
    if (own_square >= kDown) continue;
    Sums total{};
#pragma unroll
    for (int other = 0; other < kWarps; ++other) {
      total = add(total, ptx::load_shared<4>(parts + other * kWarpBytes));
    }
    store_sums<kRank>(totals, left - own_square * kSquare, total);
  }
  ptx::wait_for_copies<0>();

  float* const own = params.b_partials + (int64_t{blockIdx.x} * kWarps + warp) * kWarpCols * kRank;
#pragma unroll
  for (int j = 0; j < kAcross; ++j) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      store_sums<kRank>(own + j * kSquare * kRank + group * kMatrix, cols - j * kSquare,
                        b_sums[j][group]);
    }
  }
}

// So many lanes share the partials of one vector.
constexpr int kSharers = 4, kVectorsPerWarp = kWarpSize / kSharers;

struct Total {
  const float* partials;
  int64_t count, stride, rows;
  int cols;
  float scale;
  MatrixView to;
  int64_t block_end;
};

struct TotalParams {
  Total totals[2 * kMostAdapters];
  int pitch;
};

__global__ void __launch_bounds__(kThreads)
    thin_totals_kernel(const __grid_constant__ TotalParams params) {
  int index = 0;
  while (blockIdx.x >= params.totals[index].block_end) ++index;
  const Total& p = params.totals[index];
  const int64_t block = blockIdx.x - (index > 0 ? params.totals[index - 1].block_end : 0);
  const int64_t first = 4 * ((block * kWarps + threadIdx.x / kWarpSize) * kVectorsPerWarp +
                             lane_id() % kVectorsPerWarp);
  int64_t row = first;
  const auto col = static_cast<int>(pop_digit(row, params.pitch));
  const bool is_inside = row < p.rows && col < p.cols;
  wait_for_previous_kernel();
  Sums sum{};
#pragma unroll 8
  for (int64_t i = lane_id() / kVectorsPerWarp; is_inside && i < p.count; i += kSharers) {
    sum = add(sum, load_vector<4>(p.partials + i * p.stride + first));
  }
#pragma unroll
  for (int distance = kVectorsPerWarp; distance < kWarpSize; distance *= 2) {
    sum = make_fragment<4>(
        [&](int i) { return sum[i] + __shfl_xor_sync(kAllLanes, sum[i], distance); });
  }
  if (!is_inside || lane_id() >= kVectorsPerWarp) return;
  store_as(p.to, {.row = row, .col = col}, min(p.cols - col, 4),
           make_fragment<4>([&](int i) { return sum[i] * p.scale; }));
}

// Each slice has partials of its own, so they are short only where SMs would stay idle otherwise.
int64_t slice_rows_for(int64_t rows, int bands, int rank, int sms) {
  constexpr int kLongSlice = 128, kShortSlice = 64;
  const auto fitting = [&](int blocks, int least) {
    return std::min<int64_t>(blocks / bands, ceil_div(rows, least));
  };
  const int64_t slices = std::max(
      {fitting(sms * blocks_per_sm(rank), kLongSlice), fitting(sms, kShortSlice), int64_t{1}});
  return round_up(ceil_div(rows, slices), kStepRows);
}

template <class T, int kRank>
void launch_pass(const PassParams& params, int64_t slices, const Context& context) {
  allow_shared_memory<thin_gradients_kernel<T, kRank>>(kSharedBytes, context);
  launch(thin_gradients_kernel<T, kRank>, {slices * params.bands, kThreads, kSharedBytes}, params,
         context);
}

template <class T>
auto launch_for(int pitch) {
  return pitch == kSmallRank ? launch_pass<T, kSmallRank> : launch_pass<T, kMostRankInOnePass>;
}

}  // namespace

void thin_gradients(std::span<const ThinLayer> layers, int64_t rows, Context& context) {
  PassParams pass{.rows = rows};
  TotalParams totals{.pitch = kSmallRank};
  for (size_t i = 0; i < layers.size(); ++i) {
    pass.layers[i] = layers[i];
    pass.band_ends[i] = pass.bands += static_cast<int>(ceil_div(layers[i].cols, kBandCols));
    if (layers[i].rank > kSmallRank) totals.pitch = kMostRankInOnePass;
  }
  const int pitch = totals.pitch;
  pass.slice_rows = slice_rows_for(rows, pass.bands, pitch, context.sm_count());
  const int64_t slices = ceil_div(rows, pass.slice_rows);
  const int64_t of_band = rows * pitch, of_slice = int64_t{pass.bands} * kBandCols * pitch;
  pass.thin_partials = context.allocate_array<float>(pass.bands * of_band + slices * of_slice);
  pass.b_partials = pass.thin_partials + pass.bands * of_band;
  const bool is_half = layers[0].grad.dtype == DType::Half;
  (is_half ? launch_for<__half>(pitch) : launch_for<__nv_bfloat16>(pitch))(pass, slices, context);

  int64_t blocks = 0;
  for (size_t i = 0; i < layers.size(); ++i) {
    const ThinLayer& x = layers[i];
    const int64_t first = i > 0 ? pass.band_ends[i - 1] : 0;
    totals.totals[2 * i] = {pass.thin_partials + first * of_band,
                            pass.band_ends[i] - first,
                            of_band,
                            rows,
                            round_up(x.rank, kRankStep),
                            1,
                            x.thin_grad};
    totals.totals[2 * i + 1] = {pass.b_partials + first * kBandCols * pitch,
                                slices,
                                of_slice,
                                x.cols,
                                x.rank,
                                x.scale,
                                x.b_grad};
    for (Total& each : std::span(totals.totals + 2 * i, 2)) {
      each.block_end = blocks += each.to ? ceil_div(each.rows * pitch / 4, kThreads / kSharers) : 0;
    }
  }
  launch(thin_totals_kernel, {blocks, kThreads}, totals, context);
}

}  // namespace torch_ext::lora
