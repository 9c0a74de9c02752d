// The product's epilogue stores exp(logit - the target's logit) and adds up each tile's rows. With
// minus the sum of the others in the target's place, that is the gradient but for a row's factor.
// A tile whose logits lie too far above takes their maximum instead, and such a row is rescaled.
#include <cmath>

#include "kernels/blocks/loss_rows.cuh"
#include "kernels/blocks/whole_tiles.cuh"

namespace torch_ext::blocks {

using gemm::hopper::RowPart;

// In four chains, which hide each other's latency.
template <int kSize, class Element, class Combine>
TX_DEVICE float fold(Element element, Combine combine) {
  auto chains = make_fragment<4>(element);
#pragma unroll
  for (int i = 4; i < kSize; ++i) chains[i % 4] = combine(chains[i % 4], element(i));
  return RowPart::over_row(combine(combine(chains[0], chains[1]), combine(chains[2], chains[3])),
                           combine);
}

class LossEpilogue {
 public:
  using Params = LossParams;

  TX_DEVICE LossEpilogue(const Output& output, const Params& params)
      : output_(output), params_(params) {}

  TX_DEVICE bool reads_c() const { return false; }

  template <Values V>
  TX_DEVICE void operator()(V& values) const {
    if (output_.bias) values.combine_bias([](const auto& x, const auto& b) { return add(x, b); });
    if (__builtin_expect(is_capped(), 0)) {
      values.map([&]<int kSize>(const Fragment<float, kSize>& x) {
        return make_fragment<kSize>([&](int i) { return params_.capped(x[i]); });
      });
    }
    values.map_rows([&](int row) { return params_.targets[row]; },
                    [&](const RowPart& part, const RowTarget& target, auto& x) {
                      exponentiate(values.tile().col, part, target, x);
                    });
    if (output_.out) values.store(false, AnyStep{});
  }

 private:
  TX_DEVICE bool is_capped() const { return params_.loss.softcap > 0; }

  // No branch has an `else`: with two ways to change the accumulators, ptxas would copy them.
  template <int kSize>
  TX_DEVICE void exponentiate(int first_col, const RowPart& part, const RowTarget& target,
                              Fragment<float, kSize>& x) const {
    constexpr unsigned kCols = 4 * kSize;
    const uint64_t slot = uint64_t{first_col / kCols} * params_.rows + part.row;
    // From this lane's first column, so that each value compares with a constant.
    const int inside = params_.cols - first_col - part.col(0);
    const int own = target.col - first_col - part.col(0);
    const auto col = [](int i) { return i / 2 * 8 + i % 2; };

    if (__builtin_expect(params_.logit_sums != nullptr, 0)) {
      const float sum = fold<kSize>([&](int i) { return col(i) < inside ? x[i] : 0; }, Plus{});
      if (part.speaks_for_row) params_.logit_sums[slot] = sum;
    }
    if (__builtin_expect(inside < int{kCols} || static_cast<unsigned>(own) < kCols, 0)) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        if (col(i) >= inside || col(i) == own) x[i] = -INFINITY;
      }
    }
    const float top = fold<kSize>([&](int i) { return x[i]; }, Larger{});
    const float offset = top - target.reference() > params_.reach ? top : target.reference();
    const auto power = [&](int i) {
      return activations::power_of_two(
          fmaf(x[i] - offset, float{activations::kLog2E}, params_.lift));
    };
    // The stored values also carry the slope of the tanh, and the sum does not.
    float capped_sum = 0;
    if (__builtin_expect(is_capped(), 0)) {
      const auto take_slope = [&](int i) {
        const float value = power(i);
        x[i] += __logf(params_.slope_at(x[i]));
        return value;
      };
      capped_sum = fold<kSize>(take_slope, Plus{});
    }
    const float sum = fold<kSize>([&](int i) { return x[i] = power(i); }, Plus{});
    if (part.speaks_for_row) params_.sums[slot] = {offset, is_capped() ? capped_sum : sum};
  }

  const Output& output_;
  const Params& params_;
};

template <class T>
void run_loss(const gemm::Problem& logits, const CrossEntropy& loss, const gemm::Forced& forced,
              Context& context) {
  // bf16 could go further, but the products with it and with its reciprocal need room too.
  constexpr float kReach = std::is_same_v<T, __half> ? 0 : 30;
  const gemm::Plan plan = gemm::choose_plan(whole_tile_shape(logits, context), forced);
  const int64_t rows = logits.size.row;
  const int64_t tiles = ceil_div(logits.size.col, plan.tile_cols());
  const LossParams shared{.loss = loss,
                          .targets = context.allocate_array<RowTarget>(rows),
                          .sums = context.allocate_array<TileSum>(tiles * rows),
                          .logit_sums = loss.label_smoothing > 0
                                            ? context.allocate_array<float>(tiles * rows)
                                            : nullptr,
                          .rows = static_cast<int>(rows),
                          .cols = static_cast<int>(logits.size.col),
                          .tiles = static_cast<int>(tiles),
                          .vectors_per_tile = Divisor(plan.tile_cols() / kVectorSize<T>),
                          .inverse_softcap = loss.softcap > 0 ? 1 / loss.softcap : 0,
                          .reach = kReach,
                          .lift = -std::log2(loss.gradient_unit)};
  const RowParams params{shared,
                         logits.a.view,
                         logits.b.view,
                         logits.output.bias,
                         logits.output.out,
                         static_cast<int>(logits.k())};
  launch(target_kernel<T>, {ceil_div(rows, kRowWarps), kRowThreads}, params, context);
  run_whole_tiles<T, LossEpilogue>(logits, plan, shared, context);
  launch(loss_kernel<T>, {ceil_div(rows, kLossRows), kRowThreads}, params, context);
}

void cross_entropy(gemm::Problem logits, const CrossEntropy& loss, const gemm::Forced& forced,
                   Context& context) {
  // The plan, and so the loss's bits, must be the same with and without a gradient.
  Output& output = logits.output;
  output.out = {output.out.data,
                logits.a.view.dtype,
                {.row = round_up(logits.size.col, kLineBytes / 2), .col = 1}};
  (output.out.dtype == DType::Half ? run_loss<__half> : run_loss<__nv_bfloat16>)(logits, loss,
                                                                                 forced, context);
}

}  // namespace torch_ext::blocks
