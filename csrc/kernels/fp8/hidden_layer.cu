#include "kernels/blocks/step.cuh"
#include "kernels/epilogues/launcher.cuh"
#include "kernels/fp8/hidden_layer.h"
#include "kernels/fp8/scale.cuh"
#include "kernels/gemm/hopper/fp8_loop.cuh"

namespace torch_ext::fp8 {

using namespace epilogues;

// It holds a block of columns of each factor.
using HiddenLoop = hopper::BlockFp8Loop<gemm::kMmaRows, 2 * kScaleBlock>;

constexpr bool has_hidden_tile(gemm::Math /*math*/, gemm::ConsumerShape shape) {
  return shape == HiddenLoop::kShape;
}

// A matrix in e4m3, with a scale for each block of each row.
template <class T>
struct QuantizedOut {
  // A thread's vectors in a block of one strip of rows, oldest first. The caller keeps them.
  static constexpr int kHeld = kStripRows * kScaleBlock / kWarpSize / kVectorSize<T>;
  using Held = Fragment<Vector<T>, kHeld>;

  TypedTile<uint8_t> values;
  TypedTile<float> scales;

  template <class P>
  TX_DEVICE void store(const P& part, Held& held, const WideVector<T>& x) const {
    constexpr int kSpans = kScaleBlock / P::kSpan, kParts = kHeld / kSpans;
    held = make_fragment<kHeld>([&](int i) { return i + 1 < kHeld ? held[i + 1] : narrow<T>(x); });
    const unsigned col = part.col;
    // The vote shows ptxas that the warp stays together, without which the main loop is slower.
    if (!part.is_last || __any_sync(kAllLanes, col % kScaleBlock < kScaleBlock - P::kSpan)) return;
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      Largest<T> largest;
#pragma unroll
      for (int span = 0; span < kSpans; ++span) largest.add(held[span * kParts + i]);
      const BlockScale scale(largest.template over<P::kLanes>().of_all());
      const int row = part.row - (kParts - 1 - i) * (kWarpSize / P::kLanes);
      if (row >= part.row_end) continue;
      uint8_t* const first = values.address(row, col - (kSpans - 1) * P::kSpan);
#pragma unroll
      for (int span = 0; span < kSpans; ++span) {
        store_vector(reinterpret_cast<uint32_t*>(first + span * P::kSpan),
                     scale.rounded(widen(held[span * kParts + i])));
      }
      if (part.lane % P::kLanes == 0) *scales.address(col / kScaleBlock, row) = scale.scale;
    }
  }
};

template <class T, int kFactors>
struct HiddenLayer {
  static constexpr Traits kTraits{.factors = kFactors, .tiles_out = 1, .has_tile = has_hidden_tile};
  blocks::GatingIn<float> gating;
  QuantizedOut<T> hidden;

  template <class V>
  TX_DEVICE void operator()(V& values) const {
    blocks::with_step<T, V::kIsPass>(gating, [&](const auto& step) {
      typename QuantizedOut<T>::Held held{};
      values.each_part([&](const auto& part, const auto&... x) {
        hidden.store(part, held, step.forward(x...));
      });
    });
  }
};

bool hidden_layer(Product product, const blocks::Gating& gating, const Quantized& hidden,
                  Context& context) {
  // FP8 is rarely trained beside fp16, which would double these kernels.
  using T = __nv_bfloat16;
  product.needs_pass =
      gating.changes_factors() || product.problem.output.out.dtype != DType::BFloat16;
  const QuantizedOut<T> out{{hidden.values}, {hidden.scales.view.transposed()}};
  const auto run = [&](const auto& epilogue) {
    return Launcher(std::move(product), epilogue.kTraits, {hidden.values}, context)
        .run_in_fp8<T, HiddenLoop>(epilogue);
  };
  return product.factors ? run(HiddenLayer<T, 2>{gating, out})
                         : run(HiddenLayer<T, 1>{gating, out});
}

}  // namespace torch_ext::fp8
