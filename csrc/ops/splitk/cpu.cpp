// splitk_reduce on the CPU, threaded over runs of the result.
#include <ATen/Dispatch.h>
#include <ATen/Parallel.h>

#include "kernels/core/common.h"
#include "ops/splitk/operator.h"

namespace torch_ext::ops {
namespace {

constexpr int64_t kRun = 1024;
// Partials are added in groups, which keeps the rounding error of a long stack small.
constexpr int64_t kGroup = 64;

template <class Compute, class T>
void add_partials(const T* first, int64_t splits, int64_t stride, int64_t count, Compute* sums) {
  std::fill_n(sums, count, Compute{0});
  for (int64_t group = 0; group < splits; group += kGroup) {
    std::array<Compute, kRun> group_sums;
    std::fill_n(group_sums.begin(), count, Compute{0});
    for (int64_t split = group; split < std::min(group + kGroup, splits); ++split) {
      for (int64_t i = 0; i < count; ++i)
        group_sums[i] += static_cast<Compute>(first[split * stride + i]);
    }
    for (int64_t i = 0; i < count; ++i) sums[i] += group_sums[i];
  }
}

// `partials` is a contiguous [batch, splits, width].
template <class Compute, class T>
void sum_partials(const T* partials, int64_t splits, int64_t width, const Tensor& sums) {
  auto* results = sums.mutable_data_ptr<Compute>();
  const int64_t runs = ceil_div(width, kRun);
  const int64_t grain = ceil_div(int64_t{32768}, (splits + 1) * std::min(width, kRun));
  at::parallel_for(0, sums.numel() / width * runs, grain, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t batch = task / runs;
      const int64_t col = task % runs * kRun;
      add_partials(partials + batch * splits * width + col, splits, width,
                   std::min(kRun, width - col), results + batch * width + col);
    }
  });
}

void splitk_reduce_cpu(const SplitKArgs& args, const Tensor& out) {
  const Tensor partials = args.partials.contiguous();
  const int64_t dim = c10::maybe_wrap_dim(args.dim, partials.dim());
  const int64_t splits = partials.size(dim);
  const int64_t width = c10::multiply_integers(partials.sizes().slice(dim + 1));
  const auto is_double = [](const OptionalTensor& x) {
    return given(x) && x->scalar_type() == at::kDouble;
  };
  const bool wide = is_double(partials) || is_double(args.scaling.c) || is_double(out);
  const Tensor sums = at::empty(out.sizes(), out.options().dtype(wide ? at::kDouble : at::kFloat));
  AT_DISPATCH_FLOATING_TYPES_AND2(
      at::kHalf, at::kBFloat16, partials.scalar_type(), "splitk_reduce", [&] {
        const auto sum = wide ? sum_partials<double, scalar_t> : sum_partials<float, scalar_t>;
        sum(partials.const_data_ptr<scalar_t>(), splits, width, sums);
      });
  out.copy_(apply_scaling_cpu(sums, args.scaling));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  SplitKOperator::implement<splitk_reduce_cpu>(library, c10::DispatchKey::CPU);
}

}  // namespace torch_ext::ops
