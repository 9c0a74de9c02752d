// From the product x = input @ up.T, the hidden values and x itself.
#include "kernels/blocks/hidden.cuh"
#include "kernels/blocks/steps.cuh"

namespace torch_ext::blocks {

void hidden_forward(const gemm::Problem& product, const Hidden& hidden, const gemm::Forced& forced,
                    Context& context) {
  run_hidden<ForwardSteps>(product, hidden, {{hidden.gate}, {hidden.hidden, hidden.up}}, forced,
                           context);
}

}  // namespace torch_ext::blocks
