// The edge operators on the CPU.
#include "ops/reduce/cpu.h"

#include <cstring>
#include <numeric>

#include "ops/edges/backend.h"

namespace torch_ext::ops {
namespace {

using reduce::Prepared;

uint64_t sum_terms(const reduce::Indices& indices, int64_t size, int64_t first_place) {
  const auto sum_part = [&](int64_t begin, int64_t end, uint64_t sum) {
    for (int64_t i = begin; i < end; ++i)
      sum += reduce::Unsorted::term(first_place + i, indices[i]);
    return sum;
  };
  return at::parallel_reduce(0, size, kGrain, uint64_t{0}, sum_part, std::plus<>());
}

void sort_by_counting(const reduce::Unsorted& unsorted, const reduce::GroupingArrays& kept) {
  std::vector<int32_t> next(unsorted.groups + 1);
  for (int64_t edge = 0; edge < unsorted.edges; ++edge) ++next[unsorted.group_of(edge)];
  std::exclusive_scan(next.begin(), next.end(), next.begin(), 0);
  std::ranges::copy(next, kept.offsets);
  for (int32_t edge = 0; edge < unsorted.edges; ++edge) {
    const int32_t place = next[unsorted.group_of(edge)]++;
    kept.edge[place] = edge;
    if (unsorted.kind != reduce::Partners::None) kept.partner[place] = unsorted.partner_of(edge);
  }
}

// For fold_tile: the terms of a tile's edges.
template <class T, class Value>
auto gathered_terms(const reduce::Gather& gather, int64_t width) {
  return [&gather, width](const Tile& tile, int64_t edge) {
    const T* row = static_cast<const T*>(gather.x.data) +
                   (tile.outer * gather.sources + gather.source(edge)) * width + tile.first_col;
    const Value weight = gather.weight<reduce::ComputeType<T>>(edge, tile.head);
    return
        [row, weight](int col) { return reduce::weighted(weight, static_cast<Value>(row[col])); };
  };
}

// The gradients compute on rows and slopes of fp32 or fp64. Calls visit(Type<V>, Type<Transform>).
template <class Visit>
void visit_wide_slopes(at::ScalarType dtype, reduce::TransformKind kind, const Visit& visit) {
  const auto with_type = [&]<class V>(Type<V> type) {
    reduce::visit_slopes<V>(kind, [&](auto transform) { visit(type, transform); });
  };
  dtype == at::kDouble ? with_type(Type<double>{}) : with_type(Type<float>{});
}

Tensor widened_for(const Tensor& tensor, at::ScalarType dtype) {
  return tensor.defined() ? tensor.to(at::toOpMathType(dtype)) : tensor;
}

// The gradients of an edge's terms in `cols` columns, where it takes the row `x`, if that matters.
// Returns whether the edge is in any segment.
template <class V, class Transform>
bool sum_slopes(const reduce::Slopes& slopes, int64_t edge, V weight, const V* x,
                const Prepared<Transform>* first_prepared, int64_t width, int64_t cols, V* sums) {
  std::fill_n(sums, cols, V{0});
  bool is_read = false;
  slopes.for_each_segment(edge, [&](int64_t segment) {
    is_read = true;
    const Prepared<Transform>* prepared = first_prepared + segment * width;
    for (int64_t col = 0; col < cols; ++col) {
      const V term = Transform::kInputs > 0 ? reduce::weighted(weight, x[col]) : 0;
      sums[col] += Transform::apply(prepared[col], term, 0);
    }
  });
  return is_read;
}

class CpuEdges final : public EdgeBackend {
  Grouping group(const GroupingRequest& request) const override {
    const c10::Device device = request.keys.device();
    Grouping grouping =
        Grouping::find(request, {c10::Stream(c10::Stream::DEFAULT, device)},
                       [&](int64_t words) { return new_grouping_words(words, device); });
    const reduce::Unsorted unsorted = grouping.unsorted();
    const uint64_t fingerprint =
        unsorted.salt + sum_terms(unsorted.keys, unsorted.edges, 0) +
        sum_terms(unsorted.partners, unsorted.partner_entries(), unsorted.edges);
    // Several threads may come with the same new graph.
    static std::mutex sorting;
    const std::lock_guard lock(sorting);
    reduce::GroupingHeader& header = *grouping.arrays().header;
    if (header.fingerprint != fingerprint) {
      sort_by_counting(unsorted, grouping.arrays());
      header = {fingerprint, header.sorts + 1};
    }
    return grouping;
  }

  void reduce_edges(const SegmentLayout& layout, const Gathered& gathered,
                    const reduce::Reduction& reduction, const Tensor& out) const override {
    const reduce::Gather gather = gathered.view(layout.width);
    visit_reduction(
        gathered.x, reduction.op, [&]<class T, class Operator>(Type<T>, Type<Operator>) {
          reduce_tiles<Operator>({layout, gather.heads}, reduction,
                                 gathered_terms<T, typename Operator::Value>(gather, layout.width),
                                 out);
        });
  }

  void prepare_slopes(const SegmentLayout& layout, const Gathered& gathered,
                      const reduce::Reduction& reduction, const Tensor& grad,
                      const EdgeSlopes& slopes) const override {
    const at::ScalarType dtype = gathered.x.scalar_type();
    const Gathered wide{widened_for(gathered.x, dtype), gathered.sources, gathered.index,
                        gathered.weights};
    const reduce::Gather gather = wide.view(layout.width);
    const Tensor y = widened_for(grad, dtype);
    visit_wide_slopes(dtype, slopes.kind, [&]<class V, class Transform>(Type<V>, Type<Transform>) {
      using Operator = typename Transform::Operator;
      auto* prepared = static_cast<Prepared<Transform>*>(slopes.prepared.mutable_data_ptr());
      const V* upstream = y.const_data_ptr<V>();
      for_each_total({layout, gather.heads}, Operator(reduction),
                     gathered_terms<V, V>(gather, layout.width),
                     [&](int64_t at, const auto& total, int64_t rows) {
                       prepared[at] = Transform::prepare(reduction, total, upstream[at], rows);
                     });
    });
  }

  void source_gradient(const SegmentLayout& layout, const Gathered& gathered,
                       const EdgeSlopes& edge_slopes, const Tensor& out) const override {
    const at::ScalarType dtype = out.scalar_type();
    const Tensor x = widened_for(gathered.x, dtype);
    const reduce::Gather gather = gathered.view(layout.width);
    const reduce::Slopes slopes = edge_slopes.view();
    const int64_t width = layout.width;
    visit_wide_slopes(dtype, slopes.kind, [&]<class V, class Transform>(Type<V>, Type<Transform>) {
      const V* rows = x.defined() ? x.const_data_ptr<V>() : nullptr;
      const auto* prepared = static_cast<const Prepared<Transform>*>(slopes.prepared.data);
      const auto terms = [&](const Tile& tile, int64_t edge) {
        const V weight = gather.weight<V>(edge, tile.head);
        std::array<V, kTileCols> sums{};
        // The weight of an edge in no segment may be anything.
        const bool is_read = sum_slopes<V, Transform>(
            slopes, edge, weight, rows != nullptr ? rows + tile.segment_index : rows,
            prepared + tile.outer * slopes.count * width + tile.first_col, width, tile.cols,
            sums.data());
        return [sums, factor = is_read ? weight : 0](int col) { return factor * sums[col]; };
      };
      reduce_tiles<reduce::Sum<V>>({layout, gather.heads}, {}, terms, out);
    });
  }

  void edge_gradient(const EdgeSizes& sizes, const Gathered& gathered,
                     const EdgeSlopes& edge_slopes, bool of_weights,
                     const Tensor& out) const override {
    const at::ScalarType dtype = (of_weights ? gathered.x : out).scalar_type();
    const Tensor x = widened_for(gathered.x, dtype);
    const Tensor wide_slopes = widened_for(edge_slopes.prepared, dtype);
    const reduce::Gather gather = gathered.view(sizes.width);
    const reduce::Slopes slopes = edge_slopes.view();
    const int64_t cols = gather.head_width;
    visit_wide_slopes(dtype, slopes.kind, [&]<class V, class Transform>(Type<V>, Type<Transform>) {
      const V* rows = x.defined() ? x.const_data_ptr<V>() : nullptr;
      const auto* prepared = static_cast<const Prepared<Transform>*>(wide_slopes.const_data_ptr());
      const int64_t items = sizes.edges * gather.heads;
      // Writes the item's gradient of x, or else returns its part of the weight's.
      const auto visit_item = [&](int64_t outer, int64_t item, std::vector<V>& sums, V* results) {
        const int64_t edge = item / gather.heads;
        const int64_t head = item % gather.heads;
        const int64_t source = gather.source(edge);
        if (!reduce::is_within(source, gather.sources)) return V{0};
        const V weight = gather.weight<V>(edge, head);
        const int64_t at = (outer * gather.sources + source) * sizes.width + head * cols;
        const bool is_read =
            sum_slopes<V, Transform>(slopes, edge, weight, rows != nullptr ? rows + at : rows,
                                     prepared + outer * slopes.count * sizes.width + head * cols,
                                     sizes.width, cols, sums.data());
        if (of_weights)
          return is_read ? std::transform_reduce(sums.begin(), sums.end(), rows + at, V{0}) : V{0};
        for (int64_t col = 0; col < cols; ++col)
          results[at + col] = is_read ? weight * sums[col] : 0;
        return V{0};
      };
      // Each thread goes through memory in order.
      write_as<V>(out, [&](V* results) {
        const auto write_dots = [&](int64_t begin, int64_t end) {
          std::vector<V> sums(cols);
          std::vector<double> dots(end - begin);
          for (int64_t outer = 0; outer < sizes.outer; ++outer) {
            for (int64_t item = begin; item < end; ++item)
              dots[item - begin] += visit_item(outer, item, sums, nullptr);
          }
          std::ranges::copy(dots, results + begin);
        };
        const auto write_rows = [&](int64_t begin, int64_t end) {
          std::vector<V> sums(cols);
          for (int64_t i = begin; i < end; ++i) visit_item(i / items, i % items, sums, results);
        };
        of_weights ? at::parallel_for(0, items, ceil_div(kGrain, sizes.outer * cols), write_dots)
                   : at::parallel_for(0, sizes.outer * items, ceil_div(kGrain, cols), write_rows);
      });
    });
  }

  void copy_rows(const reduce::TakenRows& taken, const Tensor& /*out*/) const override {
    const auto copy = [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const int64_t source = row / taken.rows * taken.sources + taken.index[row % taken.rows];
        std::memcpy(static_cast<char*>(taken.to) + row * taken.row_bytes,
                    static_cast<const char*>(taken.from) + source * taken.row_bytes,
                    taken.row_bytes);
      }
    };
    at::parallel_for(0, taken.outer * taken.rows, ceil_div(kGrain, taken.row_bytes), copy);
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  implement_edge_operators<kRunOn<CpuEdges>>(library, c10::DispatchKey::CPU);
}

}  // namespace torch_ext::ops
