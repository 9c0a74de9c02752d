// Folding segments on the CPU, tile by tile. The order of combination depends on the segments
// alone, never on the number of threads.
#pragma once

#include <ATen/Dispatch.h>
#include <ATen/Parallel.h>

#include <mutex>

#include "ops/reduce/layout.h"

namespace torch_ext::ops {

inline constexpr int kTileCols = 64;
// Rows that are folded in sequence. Longer runs are halved, which keeps the rounding error small.
inline constexpr int64_t kLeafRows = 128;
// Elements that are worth a thread.
inline constexpr int64_t kGrain = 32768;

template <class Operator>
using Totals = std::array<typename Operator::Total, kTileCols>;

// The columns are `heads` equal parts, and no tile lies in two.
struct Tiling {
  const SegmentLayout& layout;
  int64_t heads = 1;
};

// One segment's rows, in up to kTileCols columns.
struct Tile {
  int64_t outer;
  int64_t first_row, rows;
  int64_t head, first_col;
  int cols;
  // Of the first column, in a tensor with one entry for each segment.
  int64_t segment_index;

  int64_t chunk_rows() const { return 2 * kGrain / cols; }
  bool is_long() const { return rows * cols > 4 * kGrain; }
};

// terms(tile, row)(col) is the value in a column of the tile. `begin` and `end` count from the
// tile's first row.
template <class Operator, class Terms>
void fold_rows(const Operator& op, const Tile& tile, int64_t begin, int64_t end, const Terms& terms,
               Totals<Operator>& totals) {
  if (end - begin > kLeafRows) {
    const int64_t middle = begin + round_up((end - begin) / 2, kLeafRows);
    Totals<Operator> rest;
    fold_rows(op, tile, begin, middle, terms, totals);
    fold_rows(op, tile, middle, end, terms, rest);
    for (int col = 0; col < tile.cols; ++col)
      totals[col] = Operator::combine(totals[col], rest[col]);
    return;
  }
  const int64_t first = tile.first_row + begin;
  const int rows = static_cast<int>(end - begin);
  if (tile.cols == 1) {
    auto state = Operator::identity();
    for (int row = 0; row < rows; ++row) state = op.fold(state, terms(tile, first + row)(0), row);
    totals[0] = Operator::widen(state, begin);
    return;
  }
  std::array<typename Operator::Local, kTileCols> states;
  std::fill_n(states.begin(), tile.cols, Operator::identity());
  for (int row = 0; row < rows; ++row) {
    const auto term = terms(tile, first + row);
    for (int col = 0; col < tile.cols; ++col) states[col] = op.fold(states[col], term(col), row);
  }
  for (int col = 0; col < tile.cols; ++col) totals[col] = Operator::widen(states[col], begin);
}

template <class Operator, class Terms>
void fold_tile(const Operator& op, const Tile& tile, const Terms& terms, Totals<Operator>& totals) {
  if (!tile.is_long()) return fold_rows(op, tile, 0, tile.rows, terms, totals);
  const int64_t step = tile.chunk_rows();
  std::vector<Totals<Operator>> chunks(ceil_div(tile.rows, step));
  at::parallel_for(0, std::ssize(chunks), 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i)
      fold_rows(op, tile, i * step, std::min((i + 1) * step, tile.rows), terms, chunks[i]);
  });
  for (size_t gap = 1; gap < chunks.size(); gap *= 2) {
    for (size_t i = 0; i + gap < chunks.size(); i += 2 * gap) {
      for (int col = 0; col < tile.cols; ++col)
        chunks[i][col] = Operator::combine(chunks[i][col], chunks[i + gap][col]);
    }
  }
  totals = chunks[0];
}

// Short tiles are dealt out to the threads. The long ones follow one by one, each with all threads.
// With `in_order`, all go one by one.
template <class Visit>
void for_each_tile(const Tiling& tiling, bool in_order, const Visit& visit) {
  const SegmentLayout& layout = tiling.layout;
  const Tensor offsets = layout.offsets.to(at::kLong);
  const Tensor ends = layout.ends.defined() ? layout.ends.to(at::kLong) : offsets.slice(0, 1);
  const auto* begin_of = offsets.const_data_ptr<int64_t>();
  const auto* end_of = ends.const_data_ptr<int64_t>();
  const int64_t count = layout.count();
  const int64_t width = layout.width;
  const int64_t head_width = width / tiling.heads;
  const int64_t head_tiles = ceil_div(head_width, kTileCols);
  const int64_t tiles = tiling.heads * head_tiles;
  const int64_t tasks = layout.outer * count * tiles;
  if (tasks == 0) return;

  std::vector<Tile> long_tiles;
  std::mutex mutex;
  const auto visit_tasks = [&](int64_t task, int64_t end) {
    int64_t head = task % tiles / head_tiles;
    int64_t col = task % head_tiles * kTileCols;
    int64_t s = task / tiles % count;
    for (int64_t outer = task / tiles / count; task < end; ++task) {
      const int64_t first_col = head * head_width + col;
      const int cols = static_cast<int>(std::min<int64_t>(head_width - col, kTileCols));
      const Tile tile{outer,
                      begin_of[s],
                      end_of[s] - begin_of[s],
                      head,
                      first_col,
                      cols,
                      (outer * count + s) * width + first_col};
      if (tile.is_long() && !in_order) {
        const std::lock_guard lock(mutex);
        long_tiles.push_back(tile);
      } else {
        visit(tile);
      }
      col = col + cols < head_width ? col + cols : 0;
      if (col == 0 && ++head == tiling.heads) {
        head = 0;
        s = s + 1 < count ? s + 1 : 0;
        outer += s == 0 ? 1 : 0;
      }
    }
  };
  const int64_t elements_each = layout.outer * layout.rows * width / tasks + 1;
  at::parallel_for(0, tasks, in_order ? tasks : ceil_div(kGrain, elements_each), visit_tasks);
  for (const Tile& tile : long_tiles) visit(tile);
}

// Calls take(index, total, rows) for each entry of a tensor with one for each segment.
template <class Operator, class Terms, class Take>
void for_each_total(const Tiling& tiling, const Operator& op, const Terms& terms,
                    const Take& take) {
  for_each_tile(tiling, false, [&](const Tile& tile) {
    Totals<Operator> totals;
    fold_tile(op, tile, terms, totals);
    for (int col = 0; col < tile.cols; ++col)
      take(tile.segment_index + col, totals[col], tile.rows);
  });
}

// Gives write(data) an array of V, which ends up in `out`.
template <class V, class Write>
void write_as(const Tensor& out, Write write) {
  const Tensor buffer = out.dtype() == caffe2::TypeMeta::Make<V>()
                            ? out
                            : at::empty(out.sizes(), out.options().dtype<V>());
  write(buffer.mutable_data_ptr<V>());
  if (!buffer.is_same(out)) out.copy_(buffer);
}

template <class Operator, class Terms>
void reduce_tiles(const Tiling& tiling, const reduce::Reduction& reduction, const Terms& terms,
                  const Tensor& out) {
  write_as<decltype(reduce::result_of<Operator>(reduction, {}, 0))>(out, [&](auto* results) {
    for_each_total(tiling, Operator(reduction), terms,
                   [&](int64_t at, const auto& total, int64_t rows) {
                     results[at] = reduce::result_of<Operator>(reduction, total, rows);
                   });
  });
}

// Calls visit(Type<T>{}, Type<Operator>{}) for the elements of x.
template <class Visit>
void visit_reduction(const Tensor& x, reduce::Op op, const Visit& visit) {
  const auto with_type = [&]<class T>(Type<T> type) {
    reduce::visit_operator<T>(op, [&](auto operator_type) { visit(type, operator_type); });
  };
  if (x.scalar_type() == at::kInt) return with_type(Type<int32_t>{});
  if (x.scalar_type() == at::kLong) return with_type(Type<int64_t>{});
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "reduce",
                                  [&] { with_type(Type<scalar_t>{}); });
}

}  // namespace torch_ext::ops
