// What attention does to the heads of q and k, in one pass: an RMSNorm of each, then the rotation.
// Either may be absent. The tensors are [batch, heads, length, size], and the tables broadcast to
// that.
#pragma once

#include "ops/common/steps.h"

namespace torch_ext::ops {

struct Heads {
  static constexpr size_t kChanged = 2;
  // Of q and k: both or neither.
  std::array<TensorOrNone, kChanged> weights;
  TensorOrNone cos, sin;
  // 0 if the results are not cut into heads.
  int64_t size = 0;
  double eps = 0, offset = 0;
  bool interleaved = false;

  static auto fields(auto& x) {
    return std::tie(x.weights[0], x.weights[1], x.cos, x.sin, x.size, x.eps, x.offset,
                    x.interleaved);
  }

  bool normalises() const { return weights[0].defined(); }
  bool changes() const { return normalises() || cos.defined(); }

  void check(const Tensor& x, size_t index) const;
  // Of q (0) or k (1), in differentiable operators.
  Tensor unfused(const Tensor& x, size_t index) const;
};

inline constexpr const char* kHeadsSchema =
    "Tensor? q_weight=None, Tensor? k_weight=None, Tensor? cos=None, Tensor? sin=None, "
    "int head_size=0, float head_eps=0., float head_offset=0., bool interleaved=False";

// One pass over tensors that are not empty. After q and k there may be a third, which is copied.
struct HeadsPass {
  const Heads& heads;
  at::TensorList inputs, results;
  // Then the inputs are the gradients of the heads, and the results those of what they came from.
  bool is_backward = false;
  // For that pass, with a norm: q and k before it, and [2, size] if its gradients are wanted.
  at::TensorList norm_inputs;
  Tensor weight_grads;

  void run() const;
};

void heads_cuda(const HeadsPass& pass);

}  // namespace torch_ext::ops
