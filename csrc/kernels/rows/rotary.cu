// A thread takes two chunks of a row, which hold both channels of each of their pairs. Under a
// norm, a row's threads are a power of two, so that they share a warp and keep their columns.
#include <bit>

#include "kernels/core/divisor.h"
#include "kernels/core/launch.cuh"
#include "kernels/reduce/splitk.h"
#include "kernels/rows/chunk.cuh"
#include "kernels/rows/rotary.h"

namespace torch_ext::rows {
namespace {

constexpr int kThreads = 256;

enum class Pass : uint8_t { Plain, Norm, NormBackward };

// As many as the registers allow.
constexpr int blocks_per_sm(Access access, Pass pass) {
  return !is_narrow(access) ? (is_whole(access) ? 2 : 1) : pass == Pass::NormBackward ? 2 : 4;
}

struct Part : RotatedPart {
  // Of a row. The first so many rotate, and the others copy.
  int rotating_threads;
  Divisor threads, rows, inner;
  int items, first_block, blocks;
};

struct Params {
  Part parts[kMaxRotatedParts];
  bool interleaved, transposed;
  double eps, offset;
  // A row for each block of a part, where the parts' sums for their weights lie side by side.
  MatrixView partials;
};

// A thread's two chunks of one row. Past the last row they have no values.
template <Access kAccess>
class Pairs {
  using Piece = Chunk<kAccess>;

 public:
  using Compute = typename Piece::Compute;
  using Loaded = Fragment<Piece, 2>;
  using Values = Fragment<typename Piece::Values, 2>;

  TX_DEVICE Pairs(const Part& part, bool interleaved, int item) : part_(part) {
    const int thread = item % part.threads;
    const int line = item / part.threads;
    const int batch = line / part.rows;
    const int rotated = static_cast<int>(part.rotated);
    row_ = {batch / part.inner, batch % part.inner, line % part.rows};
    rotates_ = thread < part.rotating_threads;
    takes_halves_ = rotates_ && !interleaved;
    col_[0] = !rotates_ ? rotated + (thread - part.rotating_threads) * 2 * kChunk
                        : thread * (takes_halves_ ? 1 : 2) * kChunk;
    col_[1] = col_[0] + (takes_halves_ ? rotated / 2 : kChunk);
    const int end = item >= part.items ? 0 : rotates_ ? rotated : static_cast<int>(part.size.col);
    count_[0] = min((takes_halves_ ? end / 2 : end) - col_[0], kChunk);
    count_[1] = min(end - col_[1], kChunk);
  }

  TX_DEVICE int col(int k) const { return col_[k]; }
  TX_DEVICE int count(int k) const { return count_[k]; }

  TX_DEVICE Loaded load(const MatrixView& matrix, bool is_needed = true) const {
    const MatrixView own = Piece::from_row(matrix, row_);
    return make_fragment<2>(
        [&](int k) { return Piece::load(own, col_[k], is_needed ? count_[k] : 0); });
  }

  TX_DEVICE Loaded load_table(const MatrixView& table) const { return load(table, rotates_); }

  TX_DEVICE void prefetch(const MatrixView& matrix) const {
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      if (count_[k] > 0) Piece::prefetch(Piece::from_row(matrix, row_), col_[k]);
    }
  }

  TX_DEVICE static Values values(const MatrixView& matrix, const Loaded& chunks) {
    return make_fragment<2>([&](int k) { return chunks[k].values(matrix); });
  }

  TX_DEVICE void store(const Values& x) const {
    const MatrixView own = Piece::from_row(part_.result, row_);
#pragma unroll
    for (int k = 0; k < 2; ++k) Piece::rounded(own, x[k]).store(own, col_[k], count_[k]);
  }

  // Gives function(k, i) for value i of chunk k.
  template <class Function>
  TX_DEVICE static Values each(Function function) {
    return make_fragment<2>(
        [&](int k) { return make_fragment<kChunk>([&](int i) { return function(k, i); }); });
  }

  // The transpose takes each sine from the pair's other channel, with the other sign.
  TX_DEVICE Values rotated(const Values& x, const Loaded& cos, const Loaded& sin,
                           bool transposed) const {
    if (!rotates_) return x;
    const Values cosines = values(part_.cos, cos);
    const Values sines = values(part_.sin, sin);
    const auto turn = [&](auto halves, auto back) {
      return each([&](int k, int i) {
        const int other_k = halves() ? 1 - k : k, other_i = halves() ? i : i ^ 1;
        const bool is_first = halves() ? k == 0 : i % 2 == 0;
        const Compute sine = back() ? sines[other_k][other_i] : sines[k][i];
        return fma(x[other_k][other_i], is_first != back() ? -sine : sine,
                   multiply(x[k][i], cosines[k][i]));
      });
    };
    const auto with = [&](auto halves) {
      return transposed ? turn(halves, std::true_type{}) : turn(halves, std::false_type{});
    };
    return takes_halves_ ? with(std::true_type{}) : with(std::false_type{});
  }

  // Over the row, by all threads of the warp.
  TX_DEVICE Compute mean_of_products(const Values& x, const Values& y) const {
    Compute sum = 0;
#pragma unroll
    for (int i = 0; i < 2 * kChunk; ++i) sum = fma(x[i % 2][i / 2], y[i % 2][i / 2], sum);
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      if (distance >= part_.threads.value()) break;
      sum += __shfl_xor_sync(kAllLanes, sum, distance);
    }
    return sum / static_cast<Compute>(static_cast<int>(part_.size.col));
  }

 private:
  const Part& part_;
  Coord row_;
  bool rotates_, takes_halves_;
  int col_[2], count_[2];
};

// By all threads of the block, each with its sums over the rows that it took.
template <Access kAccess>
TX_DEVICE void store_column_sums(const Params& params, int index,
                                 typename Pairs<kAccess>::Values sums) {
  using Compute = typename Pairs<kAccess>::Compute;
  constexpr int kWarps = kThreads / kWarpSize;
  __shared__ Compute of_warp[kWarps][kMaxNormalisedHead];
  const Part& part = params.parts[index];
#pragma unroll 1
  for (int distance = part.threads.value(); distance < kWarpSize; distance *= 2) {
    sums = Pairs<kAccess>::each([&](int k, int i) {
      return sums[k][i] + __shfl_xor_sync(kAllLanes, sums[k][i], distance);
    });
  }
  if (lane_id() < part.threads.value()) {
    const Pairs<kAccess> first_row(part, params.interleaved, lane_id());
#pragma unroll
    for (int i = 0; i < 2 * kChunk; ++i) {
      const int k = i / kChunk;
      if (i % kChunk >= first_row.count(k)) continue;
      of_warp[threadIdx.x / kWarpSize][first_row.col(k) + i % kChunk] = sums[k][i % kChunk];
    }
  }
  __syncthreads();
  static_assert(kMaxNormalisedHead <= kThreads);
  if (threadIdx.x >= part.size.col) return;
  Compute sum = 0;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) sum += of_warp[warp][threadIdx.x];
  const int64_t row = blockIdx.x - part.first_block;
  static_cast<Compute*>(params.partials.data)[row * params.partials.stride.row +
                                              index * part.size.col + threadIdx.x] = sum;
}

template <Access kAccess, Pass kPass>
__global__ void __launch_bounds__(kThreads, blocks_per_sm(kAccess, kPass))
    rotary_kernel(const __grid_constant__ Params params) {
  using Own = Pairs<kAccess>;
  using Compute = typename Own::Compute;
  int index = 0;
  while (blockIdx.x >= params.parts[index].first_block + params.parts[index].blocks) ++index;
  const Part& part = params.parts[index];
  const bool normalises = kPass != Pass::Plain && part.weight;
  const bool transposed = kPass == Pass::Plain ? params.transposed : kPass == Pass::NormBackward;
  const auto offset = static_cast<Compute>(params.offset);
  typename Own::Values sums{};

  const auto take = [&](unsigned first) {
    const Own own(part, params.interleaved, static_cast<int>(first + threadIdx.x));
    const auto input = own.load(part.input);
    const auto norm_input = own.load(part.norm_input, kPass == Pass::NormBackward && normalises);
    const auto cos = own.load_table(part.cos);
    const auto sin = own.load_table(part.sin);
    const auto weight = own.load(part.weight, normalises);
    if constexpr (kPass == Pass::NormBackward && is_whole(kAccess)) {
      // Its registers leave too few threads to keep memory busy.
      const unsigned later = min(first + part.blocks * kThreads, unsigned(part.items));
      const Own next(part, params.interleaved, static_cast<int>(later + threadIdx.x));
      next.prefetch(part.input);
      if (normalises) next.prefetch(part.norm_input);
    }
    const auto weighted = [&](const typename Own::Values& x) {
      const auto weights = Own::values(part.weight, weight);
      return Own::each([&](int k, int i) { return multiply(x[k][i], weights[k][i] + offset); });
    };
    // Normalises, and gives the factor.
    const auto normalise = [&](typename Own::Values& x) {
      const Compute scale = rsqrt(own.mean_of_products(x, x) + static_cast<Compute>(params.eps));
      // A row past the last would be 0 times infinity, if eps is 0.
      const Compute factor = first + threadIdx.x < part.items ? scale : 0;
      x = Own::each([&](int k, int i) { return multiply(x[k][i], factor); });
      return scale;
    };

    auto x = Own::values(part.input, input);
    if (kPass == Pass::Norm && normalises) {
      normalise(x);
      x = weighted(x);
    }
    x = own.rotated(x, cos, sin, transposed);
    if (kPass == Pass::NormBackward && normalises) {
      auto n = Own::values(part.norm_input, norm_input);
      const Compute scale = normalise(n);
      sums = Own::each([&](int k, int i) { return fma(x[k][i], n[k][i], sums[k][i]); });
      x = weighted(x);
      const Compute along_row = own.mean_of_products(x, n);
      x = Own::each(
          [&](int k, int i) { return multiply(scale, fma(-n[k][i], along_row, x[k][i])); });
    }
    own.store(x);
  };

  wait_for_previous_kernel();
  const unsigned start = (blockIdx.x - part.first_block) * kThreads;
  if constexpr (kPass == Pass::NormBackward) {
#pragma unroll 1
    for (unsigned first = start; first < part.items; first += part.blocks * kThreads) take(first);
    if (normalises && params.partials) store_column_sums<kAccess>(params, index, sums);
  } else {
    take(start);
  }
}

Part part_for(const RotatedPart& given) {
  const int64_t rotating = ceil_div(given.rotated, 2 * kChunk);
  int64_t threads = rotating + ceil_div(given.size.col - given.rotated, 2 * kChunk);
  if (given.weight) threads = std::bit_ceil<uint64_t>(threads);
  const int64_t items = given.size.volume() / given.size.col * threads;
  if (std::max(items, given.size.col) > INT_MAX - kThreads) {
    throw std::length_error("rotary: expected under 2^31 channels and pieces of 16 channels, got " +
                            std::to_string(given.size.col) + " and " + std::to_string(items));
  }
  const auto divisor = [](int64_t value) { return Divisor(static_cast<int>(value)); };
  return {given,
          static_cast<int>(rotating),
          divisor(threads),
          divisor(given.size.row),
          divisor(given.size.inner),
          static_cast<int>(items),
          0,
          static_cast<int>(ceil_div(items, kThreads))};
}

Access access_of(const Rotary& job) {
  std::vector<MatrixView> matrices;
  bool has_whole_chunks = true;
  for (const RotatedPart& x : job.parts) {
    matrices.insert(matrices.end(), {x.input, x.cos, x.sin, x.result, x.weight, x.norm_input});
    has_whole_chunks &=
        x.rotated % (job.interleaved ? kChunk : 2 * kChunk) == 0 && x.size.col % kChunk == 0;
  }
  return access_for(matrices, has_whole_chunks);
}

}  // namespace

void rotary(const Rotary& job, Context& context) {
  const Access access = access_of(job);
  const RotatedPart& first = job.parts[0];
  const Pass pass = !first.weight ? Pass::Plain : job.transposed ? Pass::NormBackward : Pass::Norm;
  Params params{{}, job.interleaved, job.transposed, job.eps, job.offset};
  int blocks = 0;
  int64_t weights = 0;
  for (size_t i = 0; i < job.parts.size(); ++i) {
    Part& part = params.parts[i] = part_for(job.parts[i]);
    if (pass == Pass::NormBackward) {
      // No address decides, as the count of blocks is in the bits of the sums.
      const int most = context.sm_count() * blocks_per_sm(Access::Half, pass);
      part.blocks = std::min(params.parts[0].blocks, most);
      weights += part.weight ? part.size.col : 0;
    }
    part.first_block = std::exchange(blocks, blocks + part.blocks);
  }
  const int64_t count = params.parts[0].blocks;
  if (job.weight_grads) {
    const DType dtype = access == Access::AnyInDouble ? DType::Double : DType::Float;
    params.partials = allocate_matrix({1, 1, count, weights}, dtype, kVectorBytes, context);
  }
  visit_access(access, [&](auto constant) {
    const auto kernel = pass == Pass::Plain  ? rotary_kernel<constant(), Pass::Plain>
                        : pass == Pass::Norm ? rotary_kernel<constant(), Pass::Norm>
                                             : rotary_kernel<constant(), Pass::NormBackward>;
    launch(kernel, {blocks, kThreads}, params, context);
  });
  if (job.weight_grads) {
    reduce::splitk_reduce({1, 1, 1, weights}, {params.partials, count, params.partials.stride.row},
                          {.out = job.weight_grads}, context);
  }
}

}  // namespace torch_ext::rows
