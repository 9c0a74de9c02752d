// The reductions on the CPU. The order of combination depends on the segments alone, never on the
// number of threads.
#include <ATen/Dispatch.h>
#include <ATen/Parallel.h>
#include <ATen/ops/zeros.h>

#include "ops/reduce/backend.h"

namespace torch_ext::ops {
namespace {

constexpr int kTileCols = 64;
// Rows that are folded in sequence. Longer runs are halved, which keeps the rounding error small.
constexpr int64_t kLeafRows = 128;
// Elements that are worth a thread.
constexpr int64_t kGrain = 32768;

template <class Operator>
using Totals = std::array<typename Operator::Total, kTileCols>;

// Some rows of up to kTileCols columns. Indices count elements.
struct Tile {
  int64_t first;
  int64_t rows;
  int cols;
  int64_t width;
  // Of the first column, in a tensor with one entry for each segment.
  int64_t segment_index;

  int64_t chunk_rows() const { return 2 * kGrain / cols; }
  bool is_long() const { return rows * cols > 4 * kGrain; }
};

// term(index) is the value at an element. `begin` and `end` count from the tile's first row.
template <class Operator, class Term>
void fold_rows(const Operator& op, const Tile& tile, int64_t begin, int64_t end, const Term& term,
               Totals<Operator>& totals) {
  if (end - begin > kLeafRows) {
    const int64_t middle = begin + round_up((end - begin) / 2, kLeafRows);
    Totals<Operator> rest;
    fold_rows(op, tile, begin, middle, term, totals);
    fold_rows(op, tile, middle, end, term, rest);
    for (int col = 0; col < tile.cols; ++col)
      totals[col] = Operator::combine(totals[col], rest[col]);
    return;
  }
  const int64_t first = tile.first + begin * tile.width;
  const int rows = static_cast<int>(end - begin);
  if (tile.cols == 1) {
    auto state = Operator::identity();
    for (int row = 0; row < rows; ++row)
      state = op.fold(state, term(first + row * tile.width), row);
    totals[0] = Operator::widen(state, begin);
    return;
  }
  std::array<typename Operator::Local, kTileCols> states;
  std::fill_n(states.begin(), tile.cols, Operator::identity());
  for (int row = 0; row < rows; ++row) {
    for (int col = 0; col < tile.cols; ++col)
      states[col] = op.fold(states[col], term(first + row * tile.width + col), row);
  }
  for (int col = 0; col < tile.cols; ++col) totals[col] = Operator::widen(states[col], begin);
}

template <class Operator, class Term>
void fold_tile(const Operator& op, const Tile& tile, const Term& term, Totals<Operator>& totals) {
  if (!tile.is_long()) return fold_rows(op, tile, 0, tile.rows, term, totals);
  const int64_t step = tile.chunk_rows();
  std::vector<Totals<Operator>> chunks(ceil_div(tile.rows, step));
  at::parallel_for(0, std::ssize(chunks), 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i)
      fold_rows(op, tile, i * step, std::min((i + 1) * step, tile.rows), term, chunks[i]);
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
void for_each_tile(const SegmentLayout& layout, bool in_order, const Visit& visit) {
  const Tensor offsets = layout.offsets.to(at::kLong);
  const Tensor ends = layout.ends.defined() ? layout.ends.to(at::kLong) : offsets.slice(0, 1);
  const auto* begin_of = offsets.const_data_ptr<int64_t>();
  const auto* end_of = ends.const_data_ptr<int64_t>();
  const int64_t count = layout.count();
  const int64_t width = layout.width;
  const int64_t tiles = ceil_div(width, kTileCols);
  const int64_t tasks = layout.outer * count * tiles;
  if (tasks == 0) return;

  std::vector<Tile> long_tiles;
  std::mutex mutex;
  const int64_t elements_each = layout.outer * layout.rows * width / tasks + 1;
  at::parallel_for(0, tasks, in_order ? tasks : ceil_div(kGrain, elements_each),
                   [&](int64_t task, int64_t end) {
                     int64_t col = task % tiles * kTileCols;
                     int64_t s = task / tiles % count;
                     for (int64_t outer = task / tiles / count; task < end; ++task) {
                       const Tile tile{(outer * layout.rows + begin_of[s]) * width + col,
                                       end_of[s] - begin_of[s],
                                       static_cast<int>(std::min<int64_t>(width - col, kTileCols)),
                                       width, (outer * count + s) * width + col};
                       if (tile.is_long() && !in_order) {
                         const std::lock_guard lock(mutex);
                         long_tiles.push_back(tile);
                       } else {
                         visit(tile);
                       }
                       col = col + kTileCols < width ? col + kTileCols : 0;
                       if (col == 0 && ++s == count) {
                         s = 0;
                         ++outer;
                       }
                     }
                   });
  for (const Tile& tile : long_tiles) visit(tile);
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

template <class T, class Operator>
void reduce_as(const SegmentLayout& layout, const T* x, const reduce::Reduction& reduction,
               const Tensor& out) {
  const Operator op(reduction);
  const auto term = [x](int64_t i) { return static_cast<typename Operator::Value>(x[i]); };
  write_as<decltype(reduce::result_of<Operator>(reduction, {}, 0))>(out, [&](auto* results) {
    for_each_tile(layout, false, [&](const Tile& tile) {
      Totals<Operator> totals;
      fold_tile(op, tile, term, totals);
      for (int col = 0; col < tile.cols; ++col)
        results[tile.segment_index + col] =
            reduce::result_of<Operator>(reduction, totals[col], tile.rows);
    });
  });
}

// `out` starts as zeros. Overlapping segments add to it, in order.
template <class V, class Transform>
void transform_as(const SegmentLayout& layout, const reduce::Reduction& reduction, const V* x,
                  const V* w, const V* y, V* out) {
  using Operator = typename Transform::Operator;
  const auto x_at = [x](int64_t i) { return Transform::kInputs > 0 ? x[i] : 0; };
  const auto w_at = [w](int64_t i) { return Transform::kInputs > 1 ? w[i] : 0; };
  const bool overlapping = layout.ends.defined();
  for_each_tile(layout, overlapping, [&](const Tile& tile) {
    Totals<Operator> totals;
    if constexpr (Transform::kInputs > 0) {
      fold_tile(
          Operator(reduction), tile, [&](int64_t i) { return Transform::term(x_at(i), w_at(i)); },
          totals);
    } else {
      std::fill_n(totals.begin(), tile.cols, Operator::identity());
    }
    std::array<decltype(Transform::prepare(reduction, {}, 0, 0)), kTileCols> prepared;
    for (int col = 0; col < tile.cols; ++col) {
      prepared[col] = Transform::prepare(reduction, totals[col],
                                         y != nullptr ? y[tile.segment_index + col] : 1, tile.rows);
    }
    const auto write_rows = [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        for (int col = 0; col < tile.cols; ++col) {
          const int64_t i = tile.first + row * tile.width + col;
          const V value = Transform::apply(prepared[col], x_at(i), w_at(i));
          out[i] = overlapping ? out[i] + value : value;
        }
      }
    };
    tile.is_long() ? at::parallel_for(0, tile.rows, tile.chunk_rows(), write_rows)
                   : write_rows(0, tile.rows);
  });
}

struct CpuBackend {
  static constexpr bool kValidates = true;

  static void reduce_whole(const Tensor& x, const reduce::Reduction& reduction, const Tensor& out) {
    const Tensor offsets = at::zeros({2}, at::kLong);
    offsets.mutable_data_ptr<int64_t>()[1] = x.numel();
    reduce({x.view(-1), 0, offsets, std::nullopt}, x, reduction, out);
  }

  static void offsets_from_ids(const Tensor& ids, const Tensor& offsets) {
    const Tensor wide = ids.to(at::kLong);
    const auto* id = wide.const_data_ptr<int64_t>();
    auto* offset = offsets.mutable_data_ptr<int64_t>();
    const int64_t rows = ids.size(0);
    for (int64_t s = 0, row = 0; s < offsets.size(0); ++s) {
      while (row < rows && id[row] < s) ++row;
      offset[s] = row;
    }
  }

  static void reduce(const SegmentLayout& layout, const Tensor& x,
                     const reduce::Reduction& reduction, const Tensor& out) {
    const auto run = [&]<class T>(const T* values) {
      reduce::visit_operator<T>(reduction.op, [&]<class Operator>(Type<Operator>) {
        reduce_as<T, Operator>(layout, values, reduction, out);
      });
    };
    if (x.scalar_type() == at::kInt) return run(x.const_data_ptr<int32_t>());
    if (x.scalar_type() == at::kLong) return run(x.const_data_ptr<int64_t>());
    AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "reduce",
                                    [&] { run(x.const_data_ptr<scalar_t>()); });
  }

  static void transform(const SegmentLayout& layout, const TransformCall& call) {
    const auto run = [&]<class V>(Type<V>) {
      std::vector<Tensor> widened;
      const auto data = [&](const Tensor& tensor) -> const V* {
        if (!tensor.defined()) return nullptr;
        return widened.emplace_back(tensor.to(c10::CppTypeToScalarType<V>()))
            .template const_data_ptr<V>();
      };
      write_as<V>(call.out, [&](V* out) {
        at::parallel_for(0, call.out.numel(), kGrain, [&](int64_t begin, int64_t end) {
          std::fill(out + begin, out + end, V{0});
        });
        reduce::visit_transform<V>(call.kind, [&]<class Transform>(Type<Transform>) {
          transform_as<V, Transform>(layout, call.reduction, data(call.x), data(call.w),
                                     data(call.y), out);
        });
      });
    };
    call.out.scalar_type() == at::kDouble ? run(Type<double>{}) : run(Type<float>{});
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  ReductionOperators<CpuBackend>::implement(library, c10::DispatchKey::CPU);
}

}  // namespace torch_ext::ops
