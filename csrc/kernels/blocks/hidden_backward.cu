// From the gradient of the hidden values, those of the pre-activations, and the values once more.
#include "kernels/blocks/hidden.h"
#include "kernels/blocks/step.cuh"
#include "kernels/epilogues/launcher.cuh"
#include "kernels/reduce/splitk.h"

namespace torch_ext::blocks {

using namespace epilogues;

template <class T>
struct PlainBackward {
  static constexpr Traits kTraits{.is_layer = false, .tiles_in = 1, .tiles_out = 2};
  GatingIn<Wide<T>> gating;
  TileIn<T> up;
  TileOut<T> up_grad, hidden;
  ColumnPartials<T> bias_grad;

  template <class V>
  TX_DEVICE void operator()(V& values) const {
    with_step<T, V::kIsPass>(gating, [&](const auto& step) {
      WideVector<T> sums;
      const auto each = [&](const auto& part, const auto& grad, const auto& x) {
        const Gradients<T> out = step.backward(grad, x);
        up_grad.store(part, out.up);
        hidden.store(part, out.hidden);
        bias_grad.add(part, sums, out.up);
      };
      values.each_part(each, up);
    });
  }
};

template <class T, bool kOfExperts>
struct GatedBackward {
  static constexpr Traits kTraits{.is_layer = false,
                                  .tiles_in = 2,
                                  .tiles_out = 3,
                                  .dense = !kOfExperts,
                                  .grouped = kOfExperts};
  GatingIn<Wide<T>> gating;
  TileIn<T> up, gate;
  TileOut<T> up_grad, gate_grad, hidden;
  RowIn<Wide<T>> scores;
  RowPartials<Wide<T>> score_grads;

  template <class V>
  TX_DEVICE void operator()(V& values) const {
    with_step<T, V::kIsPass>(gating, [&](const auto& step) {
      if constexpr (kOfExperts) {
        const auto each = [&](const auto& part, const auto&... x) {
          Wide<T> score_grad;
          store(part, scored_backward<T>(step, x..., score_grad));
          score_grads.add_up(part, score_grad);
        };
        values.each_part(each, up, gate, scores);
      } else {
        values.each_part(
            [&](const auto& part, const auto&... x) { store(part, step.backward(x...)); }, up,
            gate);
      }
    });
  }

  TX_DEVICE void store(const auto& part, const Gradients<T>& out) const {
    up_grad.store(part, out.up);
    gate_grad.store(part, out.gate);
    hidden.store(part, out.hidden);
  }
};

namespace {

// out = the sum of `count` rows of `cols` values.
void add_rows(const MatrixView& rows, int64_t count, int64_t cols, const MatrixView& out,
              Context& context) {
  reduce::splitk_reduce({1, 1, 1, cols},
                        {{rows.data, rows.dtype, {.col = 1}}, count, rows.stride.row},
                        {.out = {out.data, out.dtype, {.col = 1}}}, context);
}

template <class T>
void run_backward(const Product& product, const Gating& gating, const HiddenBackward& tensors,
                  Context& context) {
  const auto& [up, gate, up_grad, gate_grad, hidden, bias_grads, scores, score_grads] = tensors;
  const int64_t rows = product.problem.size.row;
  const int64_t cols = product.problem.size.col;
  const DType wide = up.dtype == DType::Double ? DType::Double : DType::Float;
  const Traits traits = scores ? GatedBackward<T, true>::kTraits
                        : gate ? GatedBackward<T, false>::kTraits
                               : PlainBackward<T>::kTraits;
  Launcher launcher(product, traits, {up, gate, up_grad, gate_grad, hidden}, context);
  if (scores) {
    auto* const partials = context.allocate_array<Wide<T>>(launcher.spans() * rows);
    launcher.run<T>(GatedBackward<T, true>{gating,
                                           {up},
                                           {gate},
                                           {up_grad},
                                           {gate_grad},
                                           {hidden},
                                           {static_cast<const Wide<T>*>(scores.data)},
                                           {partials, static_cast<unsigned>(rows)}},
                    up_grad);
    add_rows({partials, wide, {.row = rows}}, launcher.spans(), rows, {score_grads.data, wide},
             context);
  } else if (gate) {
    launcher.run<T>(GatedBackward<T, false>{gating, {up}, {gate}, {up_grad}, {gate_grad}, {hidden}},
                    up_grad);
    if (!bias_grads) return;
    // Few gated layers have biases, and the epilogue has no registers left for their sums.
    add_rows(up_grad, rows, cols, bias_grads, context);
    add_rows(gate_grad, rows, cols, {bias_grads.address({.row = 1}), bias_grads.dtype}, context);
  } else {
    const Coord size{1, 1, launcher.strips(), round_up(cols, kLineBytes / sizeof(T))};
    const MatrixView sums =
        bias_grads ? allocate_matrix(size, wide, kLineBytes, context) : MatrixView{};
    launcher.run<T>(PlainBackward<T>{gating, {up}, {up_grad}, {hidden}, {{sums}}}, up_grad);
    if (bias_grads) add_rows(sums, size.row, cols, bias_grads, context);
  }
}

}  // namespace

void hidden_backward(Product product, const Gating& gating, const HiddenBackward& tensors,
                     Context& context) {
  product.needs_pass = gating.changes_factors();
  visit_floating(tensors.up.dtype,
                 [&]<class T>(Type<T>) { run_backward<T>(product, gating, tensors, context); });
}

}  // namespace torch_ext::blocks
