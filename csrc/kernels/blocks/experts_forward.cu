// From the product with the experts' up weights, the hidden values and that product itself.
#include "kernels/blocks/experts.cuh"
#include "kernels/blocks/steps.cuh"

namespace torch_ext::blocks {

struct ExpertForwardSteps : ForwardSteps {
  static constexpr bool kOfExperts = true;
};

void experts_forward(const gemm::Problem& product, const gemm::Groups& groups,
                     const ExpertHidden& hidden, bool keeps_up, const gemm::Forced& forced,
                     Context& context) {
  const auto bytes = static_cast<unsigned>(2 * product.size.col);
  const Halves halves(hidden.pre_activations, bytes);
  run_experts<ExpertForwardSteps>(product, groups, hidden.activation,
                                  {.inputs = {halves.gate},
                                   .outputs = {hidden.hidden, keeps_up ? halves.up : nullptr},
                                   .row_bytes = 2 * bytes,
                                   .output_row_bytes = {bytes, 2 * bytes}},
                                  forced, context);
}

}  // namespace torch_ext::blocks
