// splitk_reduce on CUDA.
#include "ops/common/cuda.h"

#include "kernels/reduce/splitk.h"
#include "ops/splitk/operator.h"

namespace torch_ext::ops {
namespace {

void splitk_reduce_cuda(const SplitKArgs& args, const Tensor& out) {
  enum : uint8_t { kPartials, kC, kOut, kTensors };
  const Tensor& partials = args.partials;
  // An fp64 c widens the sum even when beta is 0, as it must for a beta on the device.
  const bool widens = given(args.scaling.c) && args.scaling.c->scalar_type() == at::kDouble;
  const Tensor c = widens ? *args.scaling.c : source_to_read(args.scaling);
  const int64_t dim = c10::maybe_wrap_dim(args.dim, partials.dim()) - partials.dim();
  JointLayout<kTensors> layout;
  for (int64_t d = -out.dim(); d < 0; ++d) {
    layout.push(out.size(d), {broadcast_stride(partials, d > dim ? d : d - 1),
                              broadcast_stride(c, d), broadcast_stride(out, d)});
  }
  const auto col = layout.pop();
  const auto row = layout.pop();
  const Scale alpha = to_scale(args.scaling.alpha);
  const Scale beta = to_scale(args.scaling.beta);
  layout.for_each_batch({&partials, &c, &out}, row, col, [&](const Coord& size, const auto& views) {
    CudaContext context(out);
    reduce::splitk_reduce(
        size, {views[kPartials], partials.size(dim), broadcast_stride(partials, dim)},
        {.out = views[kOut], .c = views[kC], .alpha = alpha, .beta = beta}, context);
  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  SplitKOperator::implement<splitk_reduce_cuda>(library, c10::DispatchKey::CUDA);
}

}  // namespace torch_ext::ops
