// The reductions on the CPU.
#include "ops/reduce/cpu.h"

#include <ATen/ops/zeros.h>

#include "ops/reduce/backend.h"

namespace torch_ext::ops {
namespace {

// For fold_tile: term(index of an element), for rows that lie in order.
template <class Term>
auto terms_in_order(const SegmentLayout& layout, Term term) {
  return [rows = layout.rows, width = layout.width, term](const Tile& tile, int64_t row) {
    const int64_t first = (tile.outer * rows + row) * width + tile.first_col;
    return [first, term](int col) { return term(first + col); };
  };
}

// `out` starts as zeros. Overlapping segments add to it, in order.
template <class V, class Transform>
void transform_as(const SegmentLayout& layout, const reduce::Reduction& reduction, const V* x,
                  const V* w, const V* y, V* out) {
  using Operator = typename Transform::Operator;
  const auto x_at = [x](int64_t i) { return Transform::kInputs > 0 ? x[i] : 0; };
  const auto w_at = [w](int64_t i) { return Transform::kInputs > 1 ? w[i] : 0; };
  const bool overlapping = layout.ends.defined();
  for_each_tile({layout}, overlapping, [&](const Tile& tile) {
    Totals<Operator> totals;
    if constexpr (Transform::kInputs > 0) {
      const auto term = [&](int64_t i) { return Transform::term(x_at(i), w_at(i)); };
      fold_tile(Operator(reduction), tile, terms_in_order(layout, term), totals);
    } else {
      std::fill_n(totals.begin(), tile.cols, Operator::identity());
    }
    std::array<decltype(Transform::prepare(reduction, {}, 0, 0)), kTileCols> prepared;
    for (int col = 0; col < tile.cols; ++col) {
      prepared[col] = Transform::prepare(reduction, totals[col],
                                         y != nullptr ? y[tile.segment_index + col] : 1, tile.rows);
    }
    const int64_t first =
        (tile.outer * layout.rows + tile.first_row) * layout.width + tile.first_col;
    const auto write_rows = [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        for (int col = 0; col < tile.cols; ++col) {
          const int64_t i = first + row * layout.width + col;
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
    const Tensor flat = x.reshape(-1);
    reduce({flat, 0, offsets, std::nullopt}, flat, reduction, out);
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

  static void flatten_batches(const reduce::BatchedIndices& all, const Tensor& out) {
    auto* offsets = out.mutable_data_ptr<int64_t>();
    for (int64_t batch = 0; batch < all.batches; ++batch) {
      uint64_t offset = 0;
      for (int64_t i = 0; i <= all.count; ++i) {
        offset = (all.are_lengths ? offset : 0) + all.entry(batch, i);
        if (i < all.per_batch()) *offsets++ = all.flat(batch, static_cast<int64_t>(offset));
      }
      TORCH_CHECK(!all.cover_rows || static_cast<int64_t>(offset) == all.rows,
                  "segment_reduce: expected lengths to add up to the number of rows, ", all.rows,
                  ", got ", static_cast<int64_t>(offset), " in batch ", batch);
    }
    *offsets = all.batches * all.rows;
  }

  static bool reduce_sparse(const Tensor& /*ids*/, const Tensor& /*x*/, int64_t /*dim*/,
                            const reduce::Reduction& /*reduction*/, const Tensor& /*out*/) {
    return false;
  }

  static void reduce(const SegmentLayout& layout, const Tensor& strided,
                     const reduce::Reduction& reduction, const Tensor& out) {
    const Tensor x = strided.contiguous();
    visit_reduction(x, reduction.op, [&]<class T, class Operator>(Type<T>, Type<Operator>) {
      const auto term = [values = x.const_data_ptr<T>()](int64_t i) {
        return static_cast<typename Operator::Value>(values[i]);
      };
      reduce_tiles<Operator>({layout}, reduction, terms_in_order(layout, term), out);
    });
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
