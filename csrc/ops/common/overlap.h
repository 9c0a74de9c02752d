// Memory checks for out=. ATen's own give up on views that are not dense, such as column slices.
#pragma once

#include "ops/common/checks.h"

namespace torch_ext::ops {

bool overlaps(const Tensor& x, const Tensor& y);
bool overlaps_itself(const Tensor& tensor);

void check_no_self_overlap(const char* op, const Tensor& out);
void check_no_overlap(const char* op, const Tensor& out, Named input);

// Whether each element of `x`, broadcast to `out`, is that very element of `out`.
bool is_same_view(const Tensor& out, const Tensor& x);

}  // namespace torch_ext::ops
