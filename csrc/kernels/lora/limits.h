// What the operators know of these kernels, also without CUDA.
#pragma once

namespace torch_ext::lora {

inline constexpr int kMostAdapters = 3;
// Ranks are padded to a vector of the narrowest type.
inline constexpr int kRankStep = 8;
// With a larger rank the arithmetic takes as long as a second pass.
inline constexpr int kMostRankInOnePass = 32;

}  // namespace torch_ext::lora
