// The mixture of experts on CUDA: describes the tensors to the kernels.
#include "kernels/blocks/experts.h"
#include "ops/common/path.h"
#include "ops/edges/operators.h"
#include "ops/moe/kernels.h"
#include "ops/products/grouped_cuda.h"

namespace torch_ext::ops {
namespace {

// Whether the Hopper kernel can gather these rows.
bool can_gather(const Tensor& by_token) {
  const MatrixView rows = matrix_view(by_token);
  return by_token.element_size() == 2 && rows.has_whole_vectors(by_token.size(1)) &&
         rows.has_plain_rows({1, 1, by_token.size(0), by_token.size(1)}) &&
         rows.stride.row <= INT32_MAX &&
         cuda_path(by_token.device(), by_token.scalar_type()) == Path::Hopper;
}

bool can_fuse(const Tensor& by_token, const Tensor& pre_activations) {
  const int64_t row_bytes = pre_activations.size(1) * pre_activations.element_size();
  return can_gather(by_token) && row_bytes % (int64_t{2} * kLineBytes) == 0 &&
         row_bytes <= UINT32_MAX;
}

// Gathering slows a product that is bound by arithmetic by about a tenth. A copy costs less than
// that where each row meets so many columns.
bool gains_from_copy(const Routing& routing, int64_t cols) {
  constexpr int64_t kManyCols = 4096;
  constexpr int64_t kManyRows = 128;
  return cols >= kManyCols && routing.tokens.size(0) >= kManyRows * (routing.offsets.size(0) - 1);
}

// The rows of each place's token, as an operand.
class TokenRows {
 public:
  TokenRows(const Tensor& by_token, const Routing& routing, bool copies)
      : rows_(copies ? kTakeRows(by_token, routing.tokens, 0) : by_token),
        routing_(routing),
        is_copy_(copies) {}

  const Tensor& matrix() const { return rows_; }

  // Of a product that has `matrix` for its b, or else for its a.
  GroupedProblem describe(const GemmArgs& product, bool is_b, const Tensor& out) const {
    auto described = describe_grouped(product, routing_.offsets, routing_.tokens.size(0), out);
    if (is_copy_) return described;
    gemm::Operand& operand = is_b ? described.problem.b : described.problem.a;
    operand.index = routing_.tokens.const_data_ptr<int32_t>();
    // A single token has no stride of its own.
    if (rows_.size(0) == 1) {
      (described.groups.cut_sum ? operand.view.stride.col : operand.view.stride.row) =
          rows_.size(1);
    }
    return described;
  }

 private:
  Tensor rows_;
  const Routing& routing_;
  bool is_copy_;
};

bool route_cuda(const Tensor& expert_ids, const Routing& out) {
  const auto data = [](const Tensor& tensor) { return tensor.mutable_data_ptr<int32_t>(); };
  CudaContext context(expert_ids);
  blocks::route({{to_buffer(expert_ids)},
                 expert_ids.numel(),
                 expert_ids.size(1),
                 out.offsets.size(0) - 1,
                 data(out.offsets),
                 data(out.slots),
                 data(out.tokens),
                 data(out.places)},
                context);
  return true;
}

bool experts_forward_cuda(const Tensor& input, const Routing& routing, const Tensor& up,
                          const OptionalTensor& up_bias, Activation activation, bool keeps_up,
                          const Tensor& pre_activations, const Tensor& hidden) {
  if (!can_fuse(input, pre_activations)) return false;
  const TokenRows rows(input, routing, gains_from_copy(routing, up.size(1)));
  const auto product_of_half = [&](int64_t half) {
    const auto of = [&](const Tensor& x) {
      return x.narrow(1, half * hidden.size(1), hidden.size(1));
    };
    GemmArgs product{.a = rows.matrix(), .b = of(up).mT()};
    if (given(up_bias)) product.bias = of(*up_bias);
    return rows.describe(product, false, of(pre_activations));
  };
  CudaContext context = context_for_products(input);
  const auto [gate, groups] = product_of_half(0);
  gemm::run_grouped(gate, groups, forced_route(), context);
  blocks::experts_forward(
      product_of_half(1).problem, groups,
      {activation, hidden.mutable_data_ptr(), pre_activations.mutable_data_ptr()}, keeps_up,
      forced_route(), context);
  return true;
}

bool experts_backward_cuda(const Tensor& grad, const Routing& routing, const Tensor& scores,
                           const Tensor& down, Activation activation, const Tensor& pre_activations,
                           const Tensor& pre_activation_grads, const Tensor& scaled_hidden,
                           const Tensor& score_grads) {
  if (!can_fuse(grad, pre_activations)) return false;
  const TokenRows rows(grad, routing, gains_from_copy(routing, down.size(2)));
  const auto [problem, groups] = rows.describe({.a = rows.matrix(), .b = down}, false, {});
  CudaContext context = context_for_products(grad);
  blocks::experts_backward(problem, groups,
                           {activation, to_buffer(scaled_hidden).data,
                            to_buffer(pre_activations).data, to_buffer(pre_activation_grads).data},
                           scores.const_data_ptr<float>(), score_grads.mutable_data_ptr<float>(),
                           forced_route(), context);
  return true;
}

bool weight_gradient_cuda(const Tensor& by_place, const Tensor& by_token, const Routing& routing,
                          bool is_peak, const Tensor& out) {
  if (!can_gather(by_token)) return false;
  const TokenRows rows(by_token, routing, !is_peak && gains_from_copy(routing, by_place.size(1)));
  const auto [problem, groups] = rows.describe({.a = by_place.t(), .b = rows.matrix()}, true, out);
  CudaContext context = context_for_products(out);
  gemm::run_grouped(problem, groups, forced_route(), context);
  return true;
}

constexpr MoeKernels kMoeOnCuda{route_cuda, experts_forward_cuda, experts_backward_cuda,
                                weight_gradient_cuda};

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  implement_moe(library, c10::DispatchKey::CUDA, &kMoeOnCuda);
}

}  // namespace torch_ext::ops
