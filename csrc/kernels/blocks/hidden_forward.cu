// From the pre-activations, the hidden values.
#include "kernels/blocks/hidden.h"
#include "kernels/blocks/step.cuh"
#include "kernels/epilogues/launcher.cuh"

namespace torch_ext::blocks {

using namespace epilogues;

template <class T, int kFactors>
struct HiddenForward {
  static constexpr Traits kTraits{.factors = kFactors, .tiles_out = 1, .grouped = kFactors == 2};
  GatingIn<Wide<T>> gating;
  TileOut<T> hidden;

  template <class V>
  TX_DEVICE void operator()(V& values) const {
    with_step<T, V::kIsPass>(gating, [&](const auto& step) {
      values.each_part(
          [&](const auto& part, const auto&... x) { hidden.store(part, step.forward(x...)); });
    });
  }
};

void hidden_forward(Product product, const Gating& gating, const MatrixView& hidden,
                    Context& context) {
  product.needs_pass = gating.changes_factors();
  visit_floating(hidden.dtype, [&]<class T>(Type<T>) {
    const auto run = [&](const auto& epilogue, const MatrixView& room) {
      Launcher(std::move(product), epilogue.kTraits, {hidden}, context).run<T>(epilogue, room);
    };
    product.factors ? run(HiddenForward<T, 2>{gating, {hidden}}, {})
                    : run(HiddenForward<T, 1>{gating, {hidden}}, hidden);
  });
}

}  // namespace torch_ext::blocks
