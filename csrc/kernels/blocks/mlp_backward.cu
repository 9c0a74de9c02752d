// From the gradient of the hidden values, those of the pre-activations, and the values once more.
#include "kernels/blocks/hidden.cuh"
#include "kernels/blocks/steps.cuh"
#include "kernels/reduce/splitk.h"

namespace torch_ext::blocks {

void hidden_backward(const gemm::Problem& product, const Hidden& hidden,
                     const MatrixView& bias_grads, const gemm::Forced& forced, Context& context) {
  const DType dtype = product.a.view.dtype;
  const auto add_up = [&](int bias, void* rows, DType type, int64_t count) {
    if (!bias_grads) return;
    const MatrixView out{bias_grads.address({.row = bias}), bias_grads.dtype, {.col = 1}};
    reduce::splitk_reduce({1, 1, 1, product.size.col},
                          {{rows, type, {.col = 1}}, count, hidden.pitch}, {.out = out}, context);
  };
  if (hidden.gate != nullptr) {
    run_hidden<BackwardSteps>(
        product, hidden,
        {{hidden.up, hidden.gate}, {hidden.up_grad, hidden.gate_grad, hidden.hidden}}, forced,
        context);
    // Few gated layers have biases, and the epilogue has no registers left for their sums.
    add_up(0, hidden.up_grad, dtype, product.size.row);
    add_up(1, hidden.gate_grad, dtype, product.size.row);
    return;
  }
  const int64_t strips = ceil_div(product.size.row, kStripRows);
  const DType wide = dtype == DType::Double ? dtype : DType::Float;
  void* sums = bias_grads ? context.allocate(strips * hidden.pitch * size_of(wide)) : nullptr;
  run_hidden<BackwardSteps>(product, hidden, {{hidden.up}, {hidden.up_grad, hidden.hidden}, sums},
                            forced, context);
  add_up(0, sums, wide, strips);
}

}  // namespace torch_ext::blocks
