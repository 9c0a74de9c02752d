// From the product x = input @ up.T, the hidden values and x itself.
#include "kernels/blocks/hidden.cuh"

namespace torch_ext::blocks {

struct ForwardSteps {
  static constexpr bool kIsForward = true;

  template <class Point>
  struct Plain {
    static constexpr int kInputs = 0, kOutputs = 2;
    static constexpr bool kSums = false;

    template <class C>
    TX_DEVICE static Fragment<C, kOutputs> apply(C up, Fragment<C, 1> /*nothing*/) {
      return {Point{up}.value(), up};
    }
  };

  template <class Point>
  struct Gated {
    static constexpr int kInputs = 1, kOutputs = 2;
    static constexpr bool kSums = false;

    template <class C>
    TX_DEVICE static Fragment<C, kOutputs> apply(C up, Fragment<C, kInputs> gate) {
      return {multiply(Point{gate[0]}.value(), up), up};
    }
  };
};

void hidden_forward(const gemm::Problem& product, const Hidden& hidden, const gemm::Forced& forced,
                    Context& context) {
  run_hidden<ForwardSteps>(product, hidden, {{hidden.gate}, {hidden.hidden, hidden.up}}, forced,
                           context);
}

}  // namespace torch_ext::blocks
