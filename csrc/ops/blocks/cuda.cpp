// The step between two layers on CUDA: describes the tensors to the kernels.
#include "kernels/blocks/hidden.h"
#include "kernels/fp8/hidden_layer.h"
#include "ops/blocks/fp8_hidden.h"
#include "ops/blocks/own_layers.h"
#include "ops/products/grouped_cuda.h"

namespace torch_ext::ops {
namespace {

// The operand is `rows`, or its transpose where the groups cut the sum.
void gather(gemm::Operand& operand, const Operand& rows, const Experts& experts, bool cuts_sum) {
  if (!rows.is_gathered) return;
  operand.index = experts.tokens.const_data_ptr<int32_t>();
  // A single token has no stride of its own.
  if (rows.values.size(0) == 1) {
    (cuts_sum ? operand.view.stride.col : operand.view.stride.row) = rows.values.size(1);
  }
}

epilogues::Product describe_layer(const Layer& layer, const Tensor& product) {
  const auto& [input, weight, gate, bias, experts, is_interleaved, terms, is_done] = layer;
  if (!experts) {
    const std::array weights{weight, gate};
    gemm::Problem problem = describe_segments(
        {input.values, {weights.data(), gate.defined() ? 2U : 1U}, bias}, product);
    problem.output.pads_rows = true;
    return {.problem = problem,
            .forced = forced_route(),
            .is_done = is_done,
            .terms = describe_terms(terms)};
  }
  auto [problem, groups] = describe_grouped({.a = input.values, .b = weight.mT(), .bias = bias},
                                            experts.offsets, experts.tokens.size(0), product);
  gather(problem.a, input, experts, false);
  return {.problem = problem,
          .forced = forced_route(),
          .groups = groups,
          .is_done = !layer.is_left_to_step(),
          .terms = describe_terms(terms)};
}

}  // namespace

void step_forward_cuda(const Layer& layer, const Tensor& product, const Gating& gating,
                       const Tensor& hidden) {
  epilogues::Product described = describe_layer(layer, product);
  const int64_t inner = hidden.size(1);
  if (layer.gate.defined()) {
    described.factors = {inner, {0, described.problem.b.first_row_of(1)}};
  } else if (layer.is_interleaved) {
    described.factors = {inner, {1, 0}, 2};
  } else if (layer.experts) {
    described.factors = {inner, {inner, 0}};
  }
  CudaContext context = context_for_products(hidden);
  blocks::hidden_forward(std::move(described), gating, matrix_view(hidden), context);
}

bool hidden_layer_cuda(const HiddenLayer& layer, const Quantized& hidden,
                       const Tensor& pre_activations) {
  const auto& [input, weight, bias, dtype, is_gated, gating, keeps] = layer;
  const auto is_plain = [](const Quantized& x) {
    return x.values.scalar_type() == at::kFloat8_e4m3fn && x.values.numel() > 0 &&
           x.scales.is_contiguous();
  };
  if (!can(hidden.values.device(), Ability::Fp8) || !is_plain(input) || !is_plain(weight))
    return false;
  const int64_t inner = hidden.values.size(1), k = input.values.size(1);
  const Coord size{1, 1, input.values.size(0), weight.values.size(0)};
  check_dimensions(size.row, size.col, k);
  epilogues::Product product{
      .problem = {size,
                  {matrix_view(input.values), size, size.row, k},
                  {matrix_view(weight.values), size, size.col, k},
                  {.out = matrix_view(pre_activations), .bias = matrix_view(bias)}},
      .forced = forced_route()};
  product.problem.output.out.dtype = to_dtype(dtype);
  product.problem.a.scales = {matrix_view(input.scales).transposed()};
  product.problem.b.scales = {matrix_view(weight.scales).transposed(), /*by_blocks=*/true};
  if (is_gated) product.factors = {inner, {inner, 0}};
  CudaContext context = context_for_products(hidden.values);
  return fp8::hidden_layer(std::move(product), gating,
                           {matrix_view(hidden.values), {matrix_view(hidden.scales).transposed()}},
                           context);
}

void step_backward_cuda(const Layer& layer, const Tensor& product, const Gating& gating,
                        const StepGradients& out) {
  CudaContext context = context_for_products(out.grads.up);
  blocks::hidden_backward(
      describe_layer(layer, product), gating,
      {matrix_view(out.pre_activations.up), matrix_view(out.pre_activations.gate),
       matrix_view(out.grads.up), matrix_view(out.grads.gate), matrix_view(out.hidden),
       matrix_view(out.bias_grads), to_buffer(layer.experts.scores), to_buffer(out.score_grads)},
      context);
}

Tensor adapted_experts_cuda(const Layer& layer) {
  const Tensor& rows = layer.input.values;
  Tensor out = at::empty({rows.size(0), layer.weight.size(1)}, rows.options());
  const epilogues::Product x = describe_layer(layer, out);
  CudaContext context = context_for_products(out);
  gemm::run_grouped(x.problem, x.groups.value(), x.forced, context, x.terms);
  return out;
}

Tensor sum_over_gathered_cuda(const Operand& x, const Operand& y, const Experts& experts,
                              at::ScalarType dtype) {
  Tensor out = at::empty({experts.offsets.size(0) - 1, x.values.size(1), y.values.size(1)},
                         x.values.options().dtype(dtype));
  auto [problem, groups] = describe_grouped({.a = x.values.t(), .b = y.values}, experts.offsets,
                                            experts.tokens.size(0), out);
  gather(problem.a, x, experts, true);
  gather(problem.b, y, experts, true);
  CudaContext context = context_for_products(out);
  gemm::run_grouped(problem, groups, forced_route(), context);
  return out;
}

}  // namespace torch_ext::ops
