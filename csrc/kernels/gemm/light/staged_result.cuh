// The direct kernel's sums on their way through shared memory, where those of a block's warps and
// of a cluster's blocks are added up in a fixed order.
#pragma once

#include "kernels/core/divisor.h"
#include "kernels/core/linear_epilogue.cuh"
#include "kernels/gemm/light/plain_result.cuh"
#include "kernels/gemm/light/run.h"
#include "kernels/reduce/slices.cuh"

namespace torch_ext::gemm::light {

// A thread runs the epilogue on so many results at a time.
constexpr int run_length(int operand_bytes) { return operand_bytes == 2 ? 8 : 4; }

// The staged tile's lines run as the result's do in memory, and so do the threads.
struct ResultLayout {
  // Its columns are along a run.
  Output output;
  bool by_columns;
  // A run lies in one line. Otherwise it crosses the lines, so that each store is coalesced.
  bool by_vector;
  // Not by vectors, and with no epilogue.
  bool is_plain;
  Divisor runs_per_line;
  // In sums.
  int pitch, size;

  ResultLayout(const Problem& problem, const Plan& plan) : by_columns(problem.is_by_columns()) {
    const Problem stored = by_columns ? problem.swapped() : problem;
    const int cols = by_columns ? plan.tile_rows() : plan.tile_cols();
    const int inside = static_cast<int>(std::min<int64_t>(cols, stored.size.col));
    by_vector = stored.output.out.has_aligned_rows(stored.size.col);
    is_plain = !by_vector && only_stores(stored.output) && stored.output.out.stride.row < 1 << 20;
    output = by_vector ? stored.output : stored.output.transposed();
    runs_per_line =
        Divisor(by_vector ? ceil_div(inside, run_length(size_of(problem.a.view.dtype))) : inside);
    pitch = cols + 4;
    size = plan.tile_rows() * plan.tile_cols() / cols * pitch;
  }

  TX_DEVICE int row_step() const { return by_columns ? 1 : pitch; }
  TX_DEVICE int col_step() const { return by_columns ? pitch : 1; }
};

// By all threads, between barriers: adds the later tiles to the first.
template <class Compute>
TX_DEVICE void add_tiles(Compute* tile, int size, int count) {
  constexpr int kSize = kVectorSize<Compute>;
  for (int i = threadIdx.x * kSize; i < size; i += blockDim.x * kSize) {
    auto sum = load_vector<kSize>(tile + i);
#pragma unroll 4
    for (int other = 1; other < count; ++other) {
      sum = add(sum, load_vector<kSize>(tile + other * size + i));
    }
    store_vector(tile + i, sum);
  }
}

// By all threads, for a plain result. Each keeps its place in a line, and they take as many lines
// at once as they can, so narrow ones coalesce too.
template <class T>
TX_DEVICE void copy_tile(const ResultLayout& layout, const Wide<T>* tile, Coord corner,
                         Coord inside) {
  constexpr int kAtOnce = 8;
  if (!layout.by_columns) {
    corner = corner.transposed();
    inside = inside.transposed();
  }
  const int length = inside.row;
  const int lines = inside.col;
  const int first_line = threadIdx.x / layout.runs_per_line;
  const int step = max(blockDim.x / layout.runs_per_line, 1);
  const int stride = layout.output.out.stride.col;
  if (first_line >= step) return;
  with_result_at<T>(layout.output.out, corner, [&]<class Out>(Out* first) {
#pragma unroll 1
    for (int place = threadIdx.x % layout.runs_per_line; place < length; place += blockDim.x) {
#pragma unroll 1
      for (int line = first_line; line < lines; line += kAtOnce * step) {
        const Wide<T>* from = tile + line * layout.pitch + place;
        Out* to = first + (line * stride + place);
        const auto is_inside = [&](int j) { return j * step < lines - line; };
        const auto values = make_fragment<kAtOnce>(
            [&](int j) { return is_inside(j) ? from[j * step * layout.pitch] : 0; });
#pragma unroll
        for (int j = 0; j < kAtOnce; ++j, to = advance(to, step * stride)) {
          if (is_inside(j)) *to = convert<Out>(values[j]);
        }
      }
    }
  });
}

// By all threads of the `blocks` that have a slice of this tile, of which this one is `rank`.
// `inside` has the tile's rows and columns that lie in the result.
template <int kRun, class Compute>
TX_DEVICE void store_tile(const ResultLayout& layout, const LinearEpilogue<Compute>& epilogue,
                          const Compute* tile, Coord corner, Coord inside, int rank, int blocks) {
  if (layout.by_columns == layout.by_vector) {
    corner = corner.transposed();
    inside = inside.transposed();
  }
  const int rows = inside.row;
  const int cols = inside.col;
  const int runs = (layout.by_vector ? rows : ceil_div(cols, kRun)) * layout.runs_per_line.value();
  const int share = blocks == 1 ? runs : ceil_div(runs, blocks);
#pragma unroll 1
  for (int i = rank * share + threadIdx.x; i < min((rank + 1) * share, runs); i += blockDim.x) {
    const int line = i / layout.runs_per_line;
    const int place = i % layout.runs_per_line;
    const int row = layout.by_vector ? line : place;
    const int col = (layout.by_vector ? place : line) * kRun;
    if (row >= rows || col >= cols) continue;
    const auto read = [&](const Compute* from) {
      if (layout.by_vector) return load_vector<kRun>(from + row * layout.pitch + col);
      return make_fragment<kRun>([&](int j) { return from[(col + j) * layout.pitch + row]; });
    };
    Fragment<Compute, kRun> sum{};
    if (blocks == 1) {
      sum = read(tile);
    } else {
#pragma unroll 4
      for (int block = 0; block < blocks; ++block) {
        sum = add(sum, read(static_cast<const Compute*>(__cluster_map_shared_rank(tile, block))));
      }
    }
    const Coord at{corner.outer, corner.inner, corner.row + row, corner.col + col};
    reduce::ResultVector<Compute, kRun> values{sum, layout.output, at, min(cols - col, kRun)};
    epilogue(values);
  }
}

}  // namespace torch_ext::gemm::light
