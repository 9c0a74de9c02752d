// The operator behind rotary.
#pragma once

#include "ops/common/steps.h"

namespace torch_ext::ops {

struct Rotary {
  static constexpr const char* kName = "_rotary";
  Tensor input, cos, sin;
  bool interleaved = false;
  // The map is linear in the input, and its transpose gives the gradient.
  bool transposed = false;

  static auto fields(auto& x) {
    return std::tie(x.input, x.cos, x.sin, x.interleaved, x.transposed);
  }

  void check() const;
  Tensor run() const;
  Tensor unfused() const;
  Tensor differentiate(const Rotary& to) const;
};

// The result is not empty.
void rotary_cpu(const Rotary& args, const Tensor& result);
void rotary_cuda(const Rotary& args, const Tensor& result);

}  // namespace torch_ext::ops
