// What the operators must know of the row kernels, also in a build without CUDA.
#pragma once

namespace torch_ext::rows {

// The widest head that is normalised in the pass that rotates it.
inline constexpr int kMaxNormalisedHead = 256;

}  // namespace torch_ext::rows
