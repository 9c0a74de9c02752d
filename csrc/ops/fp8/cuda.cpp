// FP8 on CUDA: describes the tensors to the kernels. Without those, it emulates as the CPU does.
#include "ops/grouped/cuda.h"

#include "kernels/fp8/quantize.h"
#include "ops/blocks/block.h"
#include "ops/fp8/quantize.h"
#include "ops/gemm/path.h"
#include "ops/gemm/planning.h"

namespace torch_ext::ops {
namespace {

bool has_fp8_kernels(const Tensor& x) {
  return cuda_path(x.device(), at::kFloat8_e4m3fn) == Path::Hopper;
}

// The kernel reads the scales of neighbouring rows side by side. Those of a batch may count as
// rows.
Tensor with_adjacent_rows(const Tensor& scale) {
  int64_t dim = scale.dim() - 2;
  while (dim > 0 && scale.size(dim) == 1) --dim;
  if (scale.size(dim) == 1 || scale.stride(dim) <= 1) return scale;
  return scale.movedim(-1, 0).contiguous().movedim(0, -1);
}

void scaled_gemm_cuda(const ScaledArgs& args, const Tensor& out) {
  GemmArgs product = args.product;
  if (!has_fp8_kernels(out) || product.a.numel() == 0 || product.b.numel() == 0) {
    return emulate_scaled_gemm(args, out);
  }
  const KernelGuard guard;
  const auto [a_scale, b_scale] = full_rank_scales(args);
  product.a_scale = with_adjacent_rows(spread_over_blocks(a_scale, -2, product.a.size(-2)));
  const bool has_gaps = b_scale.size(-1) == product.b.size(-1) && b_scale.stride(-1) > 1;
  product.b_scale = has_gaps ? b_scale.contiguous() : b_scale;
  if (!given(args.offsets)) return gemm_cuda(product, out);
  const Tensor offsets = args.offsets->contiguous();
  auto [problem, groups] =
      describe_grouped(product, offsets, product.a.size(args.grouped().cuts_rows() ? 0 : 1), out);
  groups.on_blocks = args.on_blocks;
  CudaContext context = context_for_products(out);
  gemm::run_grouped(problem, groups, forced_route(), context);
}

MatrixView batch_view(const Tensor& x) {
  MatrixView view = matrix_view(x);
  view.stride.inner = broadcast_stride(x, -3);
  return view;
}

fp8::Target target_of(const Layouts& layouts) {
  const auto operand = [](const Quantized& x) -> fp8::Quantized {
    if (!x.values.defined()) return {};
    return {batch_view(x.values),
            {batch_view(x.scales).transposed(), x.scales.size(-1) != x.values.size(-2)}};
  };
  return {operand(layouts.plain), operand(layouts.transposed), batch_view(layouts.sums)};
}

bool suits_quantize_kernel(const Tensor& x) {
  return std::max(x.stride(-1), x.stride(-2)) * x.element_size() <= UINT32_MAX &&
         has_fp8_kernels(x);
}

bool quantize_cuda(const Tensor& x, const Tensor& index, const Layouts& out) {
  if (!suits_quantize_kernel(x)) return false;
  const Coord size{1, x.dim() == 3 ? x.size(0) : 1, index.defined() ? index.size(0) : x.size(-2),
                   x.size(-1)};
  check_dimensions(size.row, size.col, 1);
  fp8::quantize(batch_view(x), size, index.defined() ? index.const_data_ptr<int32_t>() : nullptr,
                x.size(-2), target_of(out), CudaContext(x));
  return true;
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
          step.activation,
          up,
          step.is_gated ? first : MatrixView{},
          static_cast<const float*>(to_buffer(step.scores).data),
          target_of(hidden)};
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

constexpr QuantizeKernels kQuantizeOnCuda{quantize_cuda, quantize_hidden_cuda,
                                          quantize_hidden_backward_cuda};

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  implement_product<ScaledGemm, scaled_gemm_cuda>(library, c10::DispatchKey::CUDA);
  implement_quantize(library, c10::DispatchKey::CUDA, &kQuantizeOnCuda);
}

}  // namespace torch_ext::ops
