// Quantisation on CUDA: describes the tensors to the kernels.
#include "kernels/fp8/quantize.h"
#include "ops/common/device.h"
#include "ops/common/matrix_cuda.h"
#include "ops/quantize/quantize.h"

namespace torch_ext::ops {
namespace {

fp8::Target target_of(const Layouts& layouts) {
  const auto operand = [](const Quantized& x) -> fp8::Quantized {
    if (!x.values.defined()) return {};
    return {batch_view(x.values),
            {batch_view(x.scales).transposed(), x.grain == Grain::Block, x.grain == Grain::Shared}};
  };
  return {operand(layouts.plain), operand(layouts.transposed), batch_view(layouts.sums)};
}

bool suits_quantize_kernel(const Tensor& x) {
  return std::max(x.stride(-1), x.stride(-2)) * x.element_size() <= UINT32_MAX &&
         can(x.device(), Ability::Fp8);
}

bool suits_hidden_kernel(const Tensor& x) {
  return x.element_size() == 2 && matrix_view(x).has_aligned_rows(x.size(1)) &&
         suits_quantize_kernel(x);
}

fp8::Hidden describe_step(const HiddenStep& step, const Layouts& hidden) {
  const Tensor& both = step.pre_activations;
  const Coord size{1, 1, both.size(0), both.size(1) / (step.is_gated ? 2 : 1)};
  check_dimensions(size.row, size.col, 1);
  const MatrixView first = matrix_view(both);
  MatrixView up = first;
  if (step.is_gated) up.data = first.address({.col = size.col});
  return {size,
          step.gating,
          up,
          step.is_gated ? first : MatrixView{},
          static_cast<const float*>(to_buffer(step.scores).data),
          target_of(hidden)};
}

}  // namespace

bool quantize_cuda(const Tensor& x, const Tensor& index, const Layouts& out) {
  if (!suits_quantize_kernel(x)) return false;
  const Coord size{1, x.dim() == 3 ? x.size(0) : 1, index.defined() ? index.size(0) : x.size(-2),
                   x.size(-1)};
  check_dimensions(size.row, size.col, 1);
  fp8::quantize(batch_view(x), size, index.defined() ? index.const_data_ptr<int32_t>() : nullptr,
                x.size(-2), target_of(out), CudaContext(x));
  return true;
}

bool quantize_norm_cuda(const Norm& norm, const Tensor& sum, const Layouts& out) {
  const at::ScalarType of_sum = norm.check().dtype, dtype = norm.dtype.value_or(of_sum);
  const int64_t cols = norm.input.size(-1);
  const auto has_chunks = [&](const Tensor& x) {
    return !x.defined() || (x.is_contiguous() && is_aligned(x.const_data_ptr(), kVectorBytes));
  };
  if (c10::elementSize(dtype) != 2 || (of_sum != dtype && of_sum != at::kFloat) || cols % 8 != 0 ||
      !has_chunks(norm.input) || !has_chunks(norm.residual) ||
      !suits_quantize_kernel(as_rows(norm.input))) {
    return false;
  }
  const auto matrix = [](const Tensor& x) {
    return x.defined() ? matrix_view(as_rows(x)) : MatrixView();
  };
  const int64_t rows = norm.input.numel() / cols;
  check_dimensions(rows, cols, 1);
  CudaContext context(norm.input);
  const auto& [eps, offset, centers] = norm.options;
  const rows::NormForward job{
      {rows, cols, matrix(norm.input), matrix_view(norm.weight), eps, offset, centers},
      matrix_view(norm.bias),
      matrix(norm.residual),
      {},
      matrix(sum),
      context.allocate_array<float2>(rows)};
  rows::norm_forward(job, context);
  fp8::quantize_normalised(job, to_dtype(dtype), target_of(out), context);
  return true;
}

bool quantize_hidden_cuda(const HiddenStep& step, const Layouts& out) {
  if (!suits_hidden_kernel(step.pre_activations)) return false;
  fp8::quantize_hidden(describe_step(step, out), CudaContext(step.pre_activations));
  return true;
}

bool quantize_hidden_backward_cuda(const HiddenStep& step, const Tensor& grad,
                                   const HiddenGradients& out) {
  if (!suits_hidden_kernel(step.pre_activations) || !suits_hidden_kernel(grad)) return false;
  const auto half = [&](int64_t i) {
    return target_of(part_of(out.pre_activation_grads, -1, i * grad.size(1), grad.size(1)));
  };
  fp8::quantize_hidden_backward(
      describe_step(step, out.hidden), matrix_view(grad), half(step.is_gated ? 1 : 0),
      step.is_gated ? half(0) : fp8::Target{}, static_cast<float*>(to_buffer(out.score_grads).data),
      CudaContext(grad));
  return true;
}

}  // namespace torch_ext::ops
