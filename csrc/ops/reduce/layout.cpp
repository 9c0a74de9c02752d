#include "ops/reduce/layout.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cumsum.h>

#include <numeric>

#include "ops/reduce/operators.h"

namespace torch_ext::ops {

Cover::Cover(const SegmentLayout& layout) {
  if (!layout.ends.defined()) return;
  const auto [starts, order] = layout.offsets.to(at::kLong).sort(/*stable=*/true, 0, false);
  const Tensor ends = layout.ends.to(at::kLong).index_select(0, order);
  ends.masked_fill_(ends.eq(starts), 0);
  const Tensor past = at::arange(1, layout.count() + 1, order.options());
  const Tensor greatest = call(SegmentReduce{ends, "max", past.bitwise_and(past.sub(1)), past, 0});
  arrays_ = {order, starts, ends, greatest};
}

reduce::CoverIndex Cover::view() const {
  if (!arrays_[0].defined()) return {};
  const auto array = [&](size_t i) { return arrays_[i].const_data_ptr<int64_t>(); };
  return {array(0), array(1), array(2), array(3), arrays_[0].numel()};
}

c10::DimVector memory_order(const Tensor& x) {
  c10::DimVector order(x.dim());
  std::iota(order.begin(), order.end(), 0);
  if (x.is_contiguous() || std::ranges::count(x.strides(), 0) > 0) return order;
  std::ranges::stable_sort(order, std::greater{}, [&](int64_t d) { return x.stride(d); });
  return order;
}

void offsets_from_lengths(const Tensor& lengths, const Tensor& offsets) {
  offsets.narrow(0, 0, 1).zero_();
  Tensor sums = offsets.narrow(0, 1, lengths.size(0));
  at::cumsum_out(sums, lengths, 0, at::kLong);
}

}  // namespace torch_ext::ops
