// The mixture of experts on CUDA.
#include "ops/experts/kernels.h"

namespace torch_ext::ops {
namespace {

constexpr MoeKernels kMoeOnCuda{};

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  implement_moe(library, c10::DispatchKey::CUDA, &kMoeOnCuda);
}

}  // namespace torch_ext::ops
