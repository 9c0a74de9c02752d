// One block walks over the tokens, since the products that follow take far longer.
#include "kernels/blocks/loss.h"
#include "kernels/core/launch.cuh"
#include "kernels/core/stream.cuh"

namespace torch_ext::blocks {
namespace {

constexpr int kCompactWarps = kWarpSize;
constexpr int kCompactThreads = kCompactWarps * kWarpSize;
// The runs of 32 tokens that a warp takes in a round.
constexpr int kRuns = 8;

__global__ void __launch_bounds__(kCompactThreads)
    compact_kernel(const __grid_constant__ Compaction p) {
  __shared__ int of_warp[kCompactWarps];
  const int warp = threadIdx.x / kWarpSize;
  int count = 0;
  wait_for_previous_kernel();
  for (int64_t round = 0; round < p.tokens; round += kCompactThreads * kRuns) {
    const auto token = [&](int run) {
      return round + (warp * kRuns + run) * kWarpSize + lane_id();
    };
    const auto targets = make_fragment<kRuns>([&](int run) -> int64_t {
      if (token(run) >= p.tokens) return p.ignore_index;
      const void* at = p.target.address({.col = token(run)});
      return p.target.dtype == DType::Int32 ? *static_cast<const int*>(at)
                                            : *static_cast<const int64_t*>(at);
    });
    int own = 0;
    const auto masks = make_fragment<kRuns>([&](int run) {
      const unsigned mask = __ballot_sync(kAllLanes, targets[run] != p.ignore_index);
      own += __popc(mask);
      return mask;
    });
    __syncthreads();
    if (lane_id() == 0) of_warp[warp] = own;
    __syncthreads();
    int first = count + __reduce_add_sync(kAllLanes, lane_id() < warp ? of_warp[lane_id()] : 0);
    count += __reduce_add_sync(kAllLanes, of_warp[lane_id()]);
#pragma unroll
    for (int run = 0; run < kRuns; first += __popc(masks[run++])) {
      if (token(run) >= p.tokens) continue;
      const bool counts = targets[run] != p.ignore_index;
      const int row = first + __popc(masks[run] & ((1U << lane_id()) - 1));
      p.row_of[token(run)] = counts ? row : kNoRow;
      if (!counts) continue;
      TX_DEVICE_CHECK(0 <= targets[run] && targets[run] < p.classes,
                      "a target is outside the vocabulary");
      p.token_of[row] = static_cast<int>(token(run));
      p.class_of[row] = static_cast<int>(targets[run]);
    }
  }
  for (int64_t row = count + threadIdx.x; row < p.tokens; row += kCompactThreads) {
    p.token_of[row] = p.class_of[row] = kNoRow;
  }
  if (threadIdx.x == 0) *p.count = count;
}

}  // namespace

void compact(const Compaction& job, const Context& context) {
  launch(compact_kernel, {1, kCompactThreads}, job, context);
}

}  // namespace torch_ext::blocks
