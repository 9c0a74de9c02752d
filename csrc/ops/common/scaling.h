// The part that gemm and splitk_reduce share: alpha * result + beta * c.
#pragma once

#include "ops/common/checks.h"

namespace torch_ext::ops {

// alpha or beta: the tensor if there is one, else the number.
struct Factor {
  OptionalTensor tensor;
  double number = 1;

  bool is_number(double value) const { return !given(tensor) && number == value; }
  // A factor of 0 leaves its term out. With the number 0 beside a tensor, the compile backend asks
  // for the multiplication that the model wrote, which keeps a NaN.
  bool always_multiplies() const { return given(tensor) && number == 0; }
  // Reads a CPU tensor.
  double host_value() const { return given(tensor) ? tensor->item<double>() : number; }
};

struct Scaling {
  OptionalTensor c;
  Factor alpha;
  Factor beta;
};

void check_scaling(const char* op, const Scaling& scaling, c10::SymIntArrayRef shape,
                   Named reference);

// `out` may be c, and must be apart from the rest.
void check_scaling_memory(const char* op, const Scaling& scaling, const Tensor& out);

// Turns `accumulated` into alpha * accumulated + beta * c on the CPU, and returns it.
const Tensor& apply_scaling_cpu(const Tensor& accumulated, const Scaling& scaling);

}  // namespace torch_ext::ops
