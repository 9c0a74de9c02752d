// A thread takes two chunks of a row, which hold both channels of each of their pairs.
#include "kernels/core/divisor.h"
#include "kernels/core/launch.cuh"
#include "kernels/rows/chunk.cuh"
#include "kernels/rows/rotary.h"

namespace torch_ext::rows {
namespace {

constexpr int kThreads = 256;

struct Params {
  Rotary job;
  // Of a row. The first so many rotate, and the others copy.
  int rotating_threads;
  Divisor threads, rows, inner;
};

template <Access kAccess>
__global__ void __launch_bounds__(kThreads, is_narrow(kAccess) ? 4 : 1)
    rotary_kernel(const __grid_constant__ Params params) {
  using Piece = Chunk<kAccess>;
  const Rotary& job = params.job;
  const int item = blockIdx.x * kThreads + threadIdx.x;
  const int part = item % params.threads;
  const int line = item / params.threads;
  const int batch = line / params.rows;
  const Coord row{batch / params.inner, batch % params.inner, line % params.rows};
  const bool rotates = part < params.rotating_threads;
  const bool takes_halves = rotates && !job.interleaved;
  const int rotated = static_cast<int>(job.rotated);
  const int first = !rotates ? rotated + (part - params.rotating_threads) * 2 * kChunk
                             : part * (takes_halves ? 1 : 2) * kChunk;
  const auto col = [&](int k) { return first + k * (takes_halves ? rotated / 2 : kChunk); };
  const auto count = [&](int k) {
    const int end = takes_halves && k == 0 ? rotated / 2
                    : rotates              ? rotated
                                           : static_cast<int>(job.size.col);
    return min(end - col(k), kChunk);
  };
  const auto load = [&](const MatrixView& matrix, bool is_needed) {
    const MatrixView own = Piece::from_row(matrix, row);
    return make_fragment<2>(
        [&](int k) { return Piece::load(own, col(k), is_needed ? count(k) : 0); });
  };

  wait_for_previous_kernel();
  if (row.outer >= job.size.outer) return;
  const auto input = load(job.input, true);
  const auto cos = load(job.cos, rotates);
  const auto sin = load(job.sin, rotates);
  Fragment<Piece, 2> results;
#pragma unroll
  for (int k = 0; k < 2; ++k) {
    const auto partners = [&](const MatrixView& matrix, const Fragment<Piece, 2>& chunks) {
      if (takes_halves) return chunks[1 - k].values(matrix);
      const auto own = chunks[k].values(matrix);
      return make_fragment<kChunk>([&](int i) { return own[i ^ 1]; });
    };
    auto y = input[k].values(job.input);
    if (rotates) {
      const auto cosines = cos[k].values(job.cos);
      y = make_fragment<kChunk>([&](int i) { return multiply(y[i], cosines[i]); });
      const auto sines = job.transposed ? partners(job.sin, sin) : sin[k].values(job.sin);
      const auto others = partners(job.input, input);
      y = make_fragment<kChunk>([&](int i) {
        const bool is_first = takes_halves ? k == 0 : i % 2 == 0;
        return fma(others[i], is_first != job.transposed ? -sines[i] : +sines[i], y[i]);
      });
    }
    results[k] = Piece::rounded(job.result, y);
  }
#pragma unroll
  for (int k = 0; k < 2; ++k) results[k].store(Piece::from_row(job.result, row), col(k), count(k));
}

}  // namespace

void rotary(const Rotary& job, const Context& context) {
  const int64_t rotating = ceil_div(job.rotated, 2 * kChunk);
  const int64_t threads = rotating + ceil_div(job.size.col - job.rotated, 2 * kChunk);
  const bool has_whole_chunks =
      job.rotated % (job.interleaved ? kChunk : 2 * kChunk) == 0 && job.size.col % kChunk == 0;
  const int64_t items = job.size.volume() / job.size.col * threads;
  if (std::max(items, job.size.col) > INT_MAX - kThreads) {
    throw std::length_error("rotary: expected under 2^31 channels and pieces of 16 channels, got " +
                            std::to_string(job.size.col) + " and " + std::to_string(items));
  }
  const auto divisor = [](int64_t value) { return Divisor(static_cast<int>(value)); };
  const Params params{job, static_cast<int>(rotating), divisor(threads), divisor(job.size.row),
                      divisor(job.size.inner)};
  visit_access(
      access_for({job.input, job.cos, job.sin, job.result}, has_whole_chunks), [&](auto access) {
        launch(rotary_kernel<access()>, {ceil_div(items, kThreads), kThreads}, params, context);
      });
}

}  // namespace torch_ext::rows
