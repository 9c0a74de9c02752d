// From the product with the experts' down weights, the gradients of pre-activations and scores.
#include "kernels/blocks/experts.cuh"
#include "kernels/blocks/steps.cuh"
#include "kernels/reduce/splitk.h"

namespace torch_ext::blocks {

struct ExpertBackwardSteps {
  static constexpr bool kIsForward = false, kOfExperts = true;

  template <class Point>
  struct Gated : BackwardSteps::Gated<Point> {
    static constexpr bool kScored = true;
  };
};

void experts_backward(const gemm::Problem& product, const gemm::Groups& groups,
                      const ExpertHidden& hidden, const float* scores, float* score_grads,
                      const gemm::Forced& forced, Context& context) {
  const int64_t places = product.size.row;
  const auto bytes = static_cast<unsigned>(2 * product.size.col);
  const int64_t strips = bytes / kStripRowBytes;
  const Halves values(hidden.pre_activations, bytes);
  const Halves grads(hidden.pre_activation_grads, bytes);
  float* const dots = context.allocate_array<float>(strips * places);
  run_experts<ExpertBackwardSteps>(product, groups, hidden.activation,
                                   {.inputs = {values.up, values.gate},
                                    .outputs = {grads.up, grads.gate, hidden.hidden},
                                    .row_bytes = 2 * bytes,
                                    .output_row_bytes = {2 * bytes, 2 * bytes, bytes},
                                    .scores = scores,
                                    .dots = dots},
                                   forced, context);
  reduce::splitk_reduce({1, 1, 1, places}, {{dots, DType::Float, {.col = 1}}, strips, places},
                        {.out = {score_grads, DType::Float, {.col = 1}}}, context);
}

}  // namespace torch_ext::blocks
