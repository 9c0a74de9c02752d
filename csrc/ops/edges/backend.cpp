#include "ops/edges/backend.h"

#include <ATen/ops/arange.h>

#include "ops/common/buffers.h"

namespace torch_ext::ops {
namespace {

using reduce::Partners;
using reduce::TransformKind;

Tensor contiguous(const Tensor& tensor) { return tensor.defined() ? tensor.contiguous() : tensor; }

int64_t size_before(const Tensor& tensor, int64_t dim) {
  return c10::multiply_integers(tensor.sizes().slice(0, dim));
}

int64_t size_after(const Tensor& tensor, int64_t dim) {
  return c10::multiply_integers(tensor.sizes().slice(dim + 1));
}

Tensor as_rows(const Tensor& tensor, int64_t dim) {
  return tensor.defined() ? on_vector_boundary(tensor.contiguous(), size_after(tensor, dim))
                          : tensor;
}

// Contiguous indices, and `dim` counted from the front.
Edges checked_edges(const char* caller, const Edges& edges, const Tensor& by_segment,
                    int64_t sources, bool validate) {
  const int64_t dim = c10::maybe_wrap_dim(edges.dim, by_segment.dim());
  const int64_t count = by_segment.size(dim);
  const int64_t size = edges.size(sources).expect_int();
  TORCH_CHECK(std::max({size, sources, count}) < reduce::kMaxEdges, caller,
              ": expected fewer than ", reduce::kMaxEdges,
              " entries of index or weights, rows of x and segments, got ", size, ", ", sources,
              " and ", count);
  TORCH_CHECK(size_after(by_segment, dim) < reduce::kMaxGatheredWidth, caller,
              ": expected a row of x to hold fewer than ", reduce::kMaxGatheredWidth,
              " elements, got ", size_after(by_segment, dim));
  if (validate || by_segment.is_cpu()) validate_edges(caller, edges, sources, count);
  return {contiguous(edges.index),   edges.weights,
          contiguous(edges.offsets), contiguous(edges.ends),
          contiguous(edges.targets), dim};
}

// Segments along `edges` rows, which otherwise are like those of `like`.
SegmentLayout along_edges(const Tensor& like, int64_t dim, const Tensor& offsets,
                          const Tensor& ends, int64_t edges) {
  SegmentLayout layout(like, dim, offsets, ends);
  layout.rows = edges;
  return layout;
}

// The segment of each edge, or -1. Segments with ends have their cover instead.
Tensor owners_of(const Edges& edges, int64_t size) {
  if (!edges.offsets.defined() || edges.ends.defined()) return edges.targets;
  const Tensor from_one =
      at::arange(1, edges.offsets.size(0), edges.offsets.options().dtype<int>());
  return call(SegmentExpand{from_one, edges.offsets, {}, size, 0}).sub_(1);
}

}  // namespace

reduce::Gather Gathered::view(int64_t width) const {
  const int64_t heads = weights.defined() && weights.dim() == 2 ? weights.size(1) : 1;
  return {to_buffer(x), sources, {to_buffer(index)}, to_buffer(weights).data, heads, width / heads};
}

reduce::Slopes EdgeSlopes::view() const {
  return {kind, to_buffer(prepared), count, {to_buffer(owners)}, cover.view()};
}

// In the type that rows of `dtype` are computed in.
Tensor EdgeBackend::weights_for(const Tensor& weights, at::ScalarType dtype,
                                const Tensor& order) const {
  if (!weights.defined()) return weights;
  const Tensor wide = weights.to(at::toOpMathType(dtype)).contiguous();
  return order.defined() ? run(TakeRows{wide, order, 0}) : wide;
}

// `rows` has at most x, without which the weights are left out too.
EdgeBackend::Walk EdgeBackend::by_segment(const Edges& edges, const Gathered& rows,
                                          const Tensor& by_segment) const {
  const int64_t size = edges.size(rows.sources).expect_int();
  Tensor offsets = edges.offsets;
  Tensor index = edges.index;
  Tensor order;
  if (edges.targets.defined()) {
    const Grouping grouping = group({edges.targets, by_segment.size(edges.dim), true,
                                     index.defined() ? Partners::Listed : Partners::None, index,
                                     index.defined() ? rows.sources : 0});
    offsets = grouping.offsets();
    order = grouping.edge();
    index = index.defined() ? grouping.partner() : order;
  }
  const Tensor weights =
      rows.x.defined() ? weights_for(edges.weights, rows.x.scalar_type(), order) : Tensor();
  return {along_edges(by_segment, edges.dim, offsets, edges.ends, size),
          {rows.x, rows.sources, index, weights},
          order};
}

Tensor EdgeBackend::run(const EdgeReduce& args) const {
  Tensor out = args.empty_result();
  const int64_t sources = args.x.size(args.edges.dim);
  const Edges edges = checked_edges(args.caller(), args.edges, out, sources, args.validate);
  const reduce::Reduction reduction = check_reduction(args.caller(), args.x, args.op, args.initial,
                                                      args.empty_value, args.out_dtype)
                                          .reduction;
  const Walk walk = by_segment(edges, {as_rows(values_for(args.x, out), edges.dim), sources}, out);
  if (out.numel() == 0) return out;
  reduce_edges(walk.layout, walk.gathered, reduction, out);
  if (!is_arg(args.op) || !walk.order.defined()) return out;
  return edge_numbers(out, walk.layout.offsets, walk.order, edges.dim).contiguous();
}

// Without their owners, which depend on the order that the edges are read in.
EdgeSlopes EdgeBackend::slopes_of(const EdgeGradient& args) const {
  const auto& [grad, x, edges, sources, op, initial, dtype, of_weights] = args;
  const at::ScalarType wide = at::toOpMathType(dtype);
  EdgeSlopes slopes{TransformKind::Expand, grad, grad.size(edges.dim)};
  if (edges.ends.defined()) {
    slopes.cover = Cover(SegmentLayout{grad, edges.dim, edges.offsets, edges.ends});
    slopes.prepared = grad.to(wide);
  }
  if (op == "sum") return slopes;

  const Walk walk =
      by_segment(edges, {op == "mean" ? TensorOrNone() : x, sources.expect_int()}, grad);
  if (op == "mean") {
    const Tensor& offsets = walk.layout.offsets;
    const Tensor lengths = edges.ends.defined() ? edges.ends.sub(offsets) : offsets.diff();
    slopes.prepared = slopes.prepared.div(along(lengths.to(wide), edges.dim, grad.dim()));
    return slopes;
  }
  slopes.kind = gradient_kind(op);
  // Each of these transforms prepares two numbers.
  slopes.prepared = at::empty({2 * grad.numel()}, grad.options().dtype(wide));
  prepare_slopes(walk.layout, walk.gathered,
                 check_reduction("_edge_gradient", x, op, initial, {}, {}).reduction, grad, slopes);
  return slopes;
}

// The same walk as the forward pass, over the edges sorted by source.
void EdgeBackend::gradient_by_source(const EdgeGradient& args, EdgeSlopes slopes,
                                     const Tensor& out) const {
  const Edges& edges = args.edges;
  GroupingRequest request{edges.index, out.size(edges.dim), false, Partners::None, {}, 0};
  if (!edges.ends.defined()) {
    request.kind = edges.targets.defined() ? Partners::Listed : Partners::Offsets;
    request.partners = edges.targets.defined() ? edges.targets : edges.offsets;
    request.partner_count = slopes.count;
  }
  const Grouping grouping = group(request);
  const SegmentLayout layout =
      along_edges(out, edges.dim, grouping.offsets(), {}, edges.index.size(0));
  if (slopes.kind == TransformKind::Expand && !edges.ends.defined()) {
    const Tensor rows = values_for(slopes.prepared, out).contiguous();
    const Tensor weights = weights_for(edges.weights, rows.scalar_type(), grouping.edge());
    return reduce_edges(layout, {rows, slopes.count, grouping.partner(), weights}, {}, out);
  }
  slopes.owners = edges.ends.defined() ? grouping.edge() : grouping.partner();
  const Tensor weights = weights_for(edges.weights, args.dtype, grouping.edge());
  source_gradient(layout, {args.x, request.groups, {}, weights}, slopes, out);
}

Tensor EdgeBackend::run(const EdgeGradient& given_args) const {
  Tensor out = given_args.empty_result();
  EdgeGradient args = given_args;
  // The terms were weighted in the result's type, and must be found again.
  if (args.grad.scalar_type() == at::kDouble && args.dtype != at::kDouble && !is_linear(args.op)) {
    args.x = args.x.to(at::kDouble);
    args.dtype = at::kDouble;
    return run(args).to(out.scalar_type());
  }
  const int64_t sources = args.sources.expect_int();
  args.edges = checked_edges("_edge_gradient", args.edges, args.grad, sources, false);
  const Edges& edges = args.edges;
  const int64_t size = edges.size(sources).expect_int();
  if (out.numel() == 0 || args.grad.numel() == 0 || size == 0) return out.zero_();
  args.grad = as_rows(args.grad, edges.dim);
  args.x = as_rows(args.x, edges.dim);

  EdgeSlopes slopes = slopes_of(args);
  if (edges.index.defined() && !args.of_weights) {
    gradient_by_source(args, std::move(slopes), out);
    return out;
  }
  slopes.owners = owners_of(edges, size);
  edge_gradient({size_before(args.grad, edges.dim), size, size_after(args.grad, edges.dim)},
                {args.x, sources, edges.index, weights_for(edges.weights, args.dtype)}, slopes,
                args.of_weights, out);
  return out;
}

Tensor EdgeBackend::run(const TakeRows& args) const {
  Tensor out = args.empty_result();
  const auto& [x, index, any_dim] = args;
  const int64_t dim = c10::maybe_wrap_dim(any_dim, x.dim());
  if (x.is_cpu()) validate_range("take_rows", {"index", index}, x.size(dim));
  if (out.numel() == 0) return out;
  const Tensor rows = x.contiguous();
  const Tensor entries = index.contiguous();
  copy_rows({rows.const_data_ptr(),
             out.mutable_data_ptr(),
             {to_buffer(entries)},
             size_before(x, dim),
             x.size(dim),
             index.size(0),
             size_after(x, dim) * x.element_size()},
            out);
  return out;
}

}  // namespace torch_ext::ops
