// A new epilogue: cap * tanh(x / cap), as Gemma caps its logits, times a gain for each column.
#include "kernels/epilogues/launcher.cuh"

namespace torch_ext::epilogues {

using T = __nv_bfloat16;

// Each tile of the Hopper kernel takes seconds to compile, and this example needs only one.
constexpr bool one_tile(gemm::Math /*math*/, gemm::ConsumerShape shape) {
  return shape == gemm::ConsumerShape{64, 128};
}

struct Softcap {
  static constexpr Traits kTraits{.tiles_out = 1, .has_tile = one_tile};
  float cap;
  ColumnIn<T> gains;
  TileOut<T> out;

  TX_DEVICE void operator()(auto& values) const {
    const auto each = [&](const auto& part, const auto& x, const auto& gain) {
      const auto capped = [&](int i) { return gain[i] * cap * tanhf(x[i] / cap); };
      out.store(part, make_fragment<kVectorSize<T>>(capped));
    };
    values.each_part(each, gains);
  }
};

void softcap(const Product& product, float cap, const T* gains, const MatrixView& out,
             Context& context) {
  Launcher(product, Softcap::kTraits, {out}, context).run<T>(Softcap{cap, {gains}, {out}}, out);
}

}  // namespace torch_ext::epilogues
