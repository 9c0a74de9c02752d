// What the kernels that quantise share with their formulas.
#pragma once

namespace torch_ext::fp8 {

// A scale is its block's largest magnitude over this, and at least the least normal fp32 number.
inline constexpr float kLargest = 448;

// A row is faint if its largest magnitude is not 0, but under this share of its block's. With the
// block's scale, e4m3 would begin to lose the digits of its typical values.
inline constexpr float kFaint = 0x1p-11;

}  // namespace torch_ext::fp8
