// What another library's grouped product leaves undone: it checks no offset, and writes nothing
// outside the groups.
#include "kernels/gemm/groups.cuh"

namespace torch_ext::gemm {
namespace {

constexpr int kThreads = 256;

struct EndsParams {
  Groups groups;
  int32_t* offsets;
};

__global__ void __launch_bounds__(kThreads)
    narrow_offsets_kernel(const __grid_constant__ EndsParams params) {
  const Groups& groups = params.groups;
  const int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  wait_for_previous_kernel();
  if (i > groups.count) return;
  const int64_t begin = i == 0 ? 0 : groups.offsets[i - 1];
  const int64_t end = groups.offsets[i];
  check_group(groups, begin, end);
  params.offsets[i] = static_cast<int32_t>(end);
}

struct ClearParams {
  Groups groups;
  uint4* out;
  // Of a row, or of a group's matrix.
  int64_t vectors;
  int blocks_each;
};

// A stretch is a group's matrix, or the rows before the first group or after the last.
__global__ void __launch_bounds__(kThreads)
    clear_ungrouped_kernel(const __grid_constant__ ClearParams params) {
  const Groups& groups = params.groups;
  const int64_t stretch = blockIdx.x / params.blocks_each;
  wait_for_previous_kernel();
  int64_t begin = stretch;
  int64_t end = stretch + 1;
  if (!groups.cut_sum) {
    begin = stretch == 0 ? 0 : groups.offsets[groups.count];
    end = stretch == 0 ? groups.offsets[0] : groups.length;
  } else if (groups.offsets[begin] < groups.offsets[end]) {
    return;
  }
  for (int64_t i =
           begin * params.vectors + blockIdx.x % params.blocks_each * kThreads + threadIdx.x;
       i < end * params.vectors; i += params.blocks_each * kThreads) {
    params.out[i] = {};
  }
}

}  // namespace

void narrow_offsets(const Groups& groups, int32_t* offsets, const Context& context) {
  launch(narrow_offsets_kernel, {ceil_div(groups.count + 1, kThreads), kThreads}, {groups, offsets},
         context);
}

void clear_ungrouped(const Groups& groups, void* out, int64_t bytes_each, const Context& context) {
  const int64_t stretches = groups.cut_sum ? groups.count : 2;
  const int blocks_each = std::max<int>(8, 4 * context.sm_count() / stretches);
  launch(clear_ungrouped_kernel, {stretches * blocks_each, kThreads},
         {groups, static_cast<uint4*>(out), bytes_each / kVectorBytes, blocks_each}, context);
}

}  // namespace torch_ext::gemm
