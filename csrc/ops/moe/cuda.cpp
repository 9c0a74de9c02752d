// The routing on CUDA: describes the tensors to the kernels.
#include "ops/common/cuda.h"

#include "kernels/blocks/routing.h"
#include "ops/moe/routing.h"

namespace torch_ext::ops {

void route_cuda(const Tensor& expert_ids, const Routing& out) {
  const auto data = [](const Tensor& tensor) { return tensor.mutable_data_ptr<int32_t>(); };
  CudaContext context(expert_ids);
  blocks::route({{to_buffer(expert_ids)},
                 expert_ids.numel(),
                 expert_ids.size(1),
                 out.offsets.size(0) - 1,
                 data(out.offsets),
                 data(out.slots),
                 data(out.tokens),
                 data(out.places)},
                context);
}

}  // namespace torch_ext::ops
