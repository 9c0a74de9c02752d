#include "ops/loss/labelled.h"

#include <ATen/ops/_assert_async.h>
#include <ATen/ops/empty.h>

namespace torch_ext::ops {
namespace {

void check_classes(const Loss& args, const Tensor& target) {
  const int64_t classes = args.weight.size(0);
  const Tensor is_bad =
      target.lt(0).logical_or_(target.ge(classes)).logical_and_(target.ne(args.ignore_index));
  if (target.is_cuda()) {
    at::_assert_async(is_bad.any().logical_not_(), "torch_ext: a target is outside the vocabulary");
  } else if (is_bad.any().item<bool>()) {
    const auto position = is_bad.nonzero()[0].item<int64_t>();
    TORCH_CHECK(false, args.caller(), ": expected each target to be from 0 to ", classes - 1,
                " or ignore_index, ", args.ignore_index, ", got ", target[position].item<int64_t>(),
                " at position ", position);
  }
}

bool runs_our_kernels(const Tensor& x) { return x.is_cuda() && can(x.device(), Ability::Run); }

}  // namespace

Labelled::Labelled(const Loss& args) {
  const int64_t tokens = args.target.numel();
  TORCH_CHECK(tokens <= INT32_MAX, args.caller(), ": expected under 2^31 tokens, got ", tokens);
  if constexpr (kHasCuda) {
    if (runs_our_kernels(args.target)) {
      const Tensor words = at::empty({3 * tokens + 1}, args.target.options().dtype(at::kInt));
      compact_cuda(args, args.target.flatten(), words);
      token_of = words.narrow(0, 0, tokens);
      class_of = words.narrow(0, tokens, tokens);
      row_of = words.narrow(0, 2 * tokens, tokens);
      count = words[3 * tokens];
      return;
    }
  }
  const Tensor target = args.target.flatten().to(at::kLong);
  check_classes(args, target);
  const Tensor counts = target.ne(args.ignore_index);
  count = counts.sum(at::kInt);
  const int64_t rows = target.is_cpu() ? count.item<int64_t>() : tokens;
  token_of = counts.nonzero_static(rows, kNoRow).squeeze(1).to(at::kInt);
  class_of = target.index_select(0, token_of.clamp_min(0)).to(at::kInt);
  class_of.masked_fill_(token_of.lt(0), kNoRow);
  row_of = counts.cumsum(0, at::kInt).sub_(1).masked_fill_(counts.logical_not(), kNoRow);
}

Tensor ScaledRows::into(const Tensor& out) const {
  if (out.numel() == 0 || x.size(0) == 0) return out.zero_();
  if constexpr (kHasCuda) {
    if (x.scalar_type() != at::kDouble && runs_our_kernels(x)) {
      scale_rows_cuda(*this, out);
      return out;
    }
  }
  const auto taken = [&](const Tensor& rows) {
    return index.defined() ? rows.index_select(0, index.clamp_min(0)) : rows;
  };
  out.copy_(factors.defined()
                ? taken(x).mul((are_of_source ? taken(factors) : factors).unsqueeze(1))
                : taken(x));
  return index.defined() ? out.masked_fill_(index.lt(0).unsqueeze(1), 0) : out;
}

Tensor ScaledRows::as_new() const {
  return into(at::empty({(index.defined() ? index : x).size(0), x.size(1)}, x.options()));
}

}  // namespace torch_ext::ops
