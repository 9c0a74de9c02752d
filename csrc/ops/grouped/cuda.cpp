// grouped_gemm on CUDA.
#include "ops/grouped/operator.h"

namespace torch_ext::ops {

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  implement_grouped_gemm<grouped_gemm_by_loop>(library, c10::DispatchKey::CUDA);
}

}  // namespace torch_ext::ops
