// What a device does for the edge operators, and the steps that lead up to that.
#pragma once

#include "kernels/reduce/edges/edges.h"
#include "ops/edges/grouping.h"
#include "ops/edges/operators.h"
#include "ops/reduce/layout.h"

namespace torch_ext::ops {

// As reduce::Gather, with contiguous tensors.
struct Gathered {
  Tensor x;
  int64_t sources;
  Tensor index, weights;

  reduce::Gather view(int64_t width) const;
};

// As reduce::Slopes.
struct EdgeSlopes {
  reduce::TransformKind kind;
  Tensor prepared;
  int64_t count;
  Tensor owners;
  Cover cover;

  reduce::Slopes view() const;
};

struct EdgeSizes {
  int64_t outer, edges, width;
};

// The functions of kernels/reduce/edges/kernels.h. No result is empty.
class EdgeBackend {
 public:
  virtual ~EdgeBackend() = default;

  Tensor run(const EdgeReduce& args) const;
  Tensor run(const EdgeGradient& args) const;
  Tensor run(const TakeRows& args) const;

 private:
  // Edges in the order of the segments that run along them.
  struct Walk {
    SegmentLayout layout;
    Gathered gathered;
    // The edge at each place, if they came in another order.
    Tensor order;
  };

  virtual Grouping group(const GroupingRequest& request) const = 0;
  virtual void reduce_edges(const SegmentLayout& layout, const Gathered& gathered,
                            const reduce::Reduction& reduction, const Tensor& out) const = 0;
  virtual void prepare_slopes(const SegmentLayout& layout, const Gathered& gathered,
                              const reduce::Reduction& reduction, const Tensor& grad,
                              const EdgeSlopes& slopes) const = 0;
  virtual void source_gradient(const SegmentLayout& layout, const Gathered& gathered,
                               const EdgeSlopes& slopes, const Tensor& out) const = 0;
  virtual void edge_gradient(const EdgeSizes& sizes, const Gathered& gathered,
                             const EdgeSlopes& slopes, bool of_weights,
                             const Tensor& out) const = 0;
  virtual void copy_rows(const reduce::TakenRows& taken, const Tensor& out) const = 0;

  Tensor weights_for(const Tensor& weights, at::ScalarType dtype, const Tensor& order = {}) const;
  Walk by_segment(const Edges& edges, const Gathered& rows, const Tensor& by_segment) const;
  EdgeSlopes slopes_of(const EdgeGradient& args) const;
  void gradient_by_source(const EdgeGradient& args, EdgeSlopes slopes, const Tensor& out) const;
};

template <class Backend>
inline constexpr auto kRunOn = [](const auto& args) { return Backend().run(args); };

}  // namespace torch_ext::ops
