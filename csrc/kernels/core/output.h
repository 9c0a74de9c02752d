// What happens to a product or a sum on its way to memory.
#pragma once

#include <initializer_list>

#include "kernels/core/matrix.h"

namespace torch_ext {

// A factor given by value, or by a device pointer that the kernel reads when it runs.
struct Scale {
  double value = 1;
  const void* pointer = nullptr;
  DType dtype = DType::Float;
  // Otherwise a factor of 0 leaves its term out.
  bool always_multiplies = false;

  bool is_number(double number) const { return pointer == nullptr && value == number; }
};

// Beyond this magnitude, each activation's gate is 0 or 1, in fp64 too.
inline constexpr float kSaturation = 1000;

// activations.h lists them all. These are the ones that other code names.
enum class Activation : uint8_t { None, Relu, Gelu, GeluTanh, Silu };

// ReLU alone commutes with a rounding, and shows its derivative in its result.
constexpr bool is_smooth(Activation activation) {
  return activation != Activation::None && activation != Activation::Relu;
}

// The tensors and scalars of the linear epilogue, which computes
// out = activation(alpha * accumulated + beta * c + bias). All views but `out` may be absent.
struct Output {
  MatrixView out;
  MatrixView c;
  MatrixView bias;
  Scale alpha;
  Scale beta;
  Activation activation = Activation::None;
  // A second result, for the backward pass. It has the type and the strides of `out`.
  MatrixView pre_activation;
  // The rows of `out` may be written on to the end of their last vector.
  bool pads_rows = false;

  Output transposed() const {
    Output output = *this;
    for (MatrixView* view : {&output.out, &output.c, &output.bias, &output.pre_activation}) {
      *view = view->transposed();
    }
    return output;
  }
};

}  // namespace torch_ext
