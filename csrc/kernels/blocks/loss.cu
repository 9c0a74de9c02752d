// The product's epilogue stores exp(logit - the target's logit) and adds up each span of a row.
// With minus the sum of the others in the target's place, that is the gradient but for a row's
// factor. A span whose logits lie too far above takes their maximum instead, and such a row is
// rescaled.
#include <cmath>

#include "kernels/blocks/loss_rows.cuh"
#include "kernels/epilogues/launcher.cuh"

namespace torch_ext::blocks {

using namespace epilogues;

template <class T>
struct Exponentiate {
  static constexpr Traits kTraits{.rounds = false};
  LossParams p;
  RowIn<RowTarget> targets;
  RowPartials<SpanSum> sums;
  RowPartials<float> logit_sums, moments;

  TX_DEVICE void operator()(auto& values) const {
    values.each_part([&](auto&&... each) { exponentiate(each...); }, targets);
  }

 private:
  static constexpr float kFarBelow = std::numeric_limits<float>::max();
  static constexpr float kLeastNormal = std::numeric_limits<float>::min();

  // One instruction, since it need not heed subnormal arguments.
  TX_DEVICE static float logarithm_to_base_two(float x) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }

  TX_DEVICE bool is_capped() const { return p.loss.softcap > 0; }

  // No branch has an `else`: with two ways to change the accumulators, ptxas would copy them.
  template <class P>
  TX_DEVICE void exponentiate(const P& part, Fragment<float, P::kSize>& x,
                              const RowTarget& target) const {
    // From this lane's first column, so that each value compares with a constant.
    const int inside = part.cols - part.col;
    const int own = target.col - part.col;
    if (__builtin_expect(is_capped(), 0)) {
      x = make_fragment<P::kSize>([&](int i) { return p.capped(x[i]); });
    }
    if (__builtin_expect(logit_sums.data != nullptr, 0)) {
      const auto if_inside = [&](int i) { return part.offset(i) < inside ? x[i] : 0; };
      logit_sums.store(part, __all_sync(kAllLanes, inside >= P::kSpan)
                                 ? part.fold([&](int i) { return x[i]; }, Plus{})
                                 : part.fold(if_inside, Plus{}));
    }
    if (__builtin_expect(inside < P::kSpan || static_cast<unsigned>(own) < P::kSpan, 0)) {
#pragma unroll
      for (int i = 0; i < P::kSize; ++i) {
        if (part.offset(i) >= inside || part.offset(i) == own) x[i] = -INFINITY;
      }
    }
    const float top = part.fold([&](int i) { return x[i]; }, Larger{});
    const float offset = top - target.reference() > p.reach ? top : target.reference();
    const auto power = [&](int i) {
      const float exponent = fmaf(x[i] - offset, p.to_exponent, p.lift);
      // The faster one flushes subnormal results.
      return Float16<T> ? activations::power_of_two(exponent) : exp2f(exponent);
    };
    if (__builtin_expect(moments.data != nullptr, 0)) {
      // A logit of -inf counts as 0.
      const auto moment = [&](int i) { return power(i) * fmaxf(x[i] - offset, -kFarBelow); };
      if (is_capped()) moments.store(part, part.fold(moment, Plus{}));
      bool is_beaten = top > target.logit;
      if (__any_sync(kAllLanes, top == target.logit)) {
        const auto if_before = [&](int i) { return part.offset(i) < own ? x[i] : -INFINITY; };
        is_beaten |= part.fold(if_before, Larger{}) == target.logit;
      }
      // Any span may say so.
      if (is_beaten && part.row < part.row_end && part.lane % P::kLanes == 0) {
        p.loss.is_top1[part.row] = 0;
      }
    }
    // The stored values also carry the slope of the tanh, and the sum does not.
    float capped_sum = 0;
    if (__builtin_expect(is_capped(), 0)) {
      const auto take_slope = [&](int i) {
        const float value = power(i);
        x[i] = fmaf(__logf(p.slope_at(x[i])), p.temperature, x[i]);
        return value;
      };
      capped_sum = part.fold(take_slope, Plus{});
    }
    const float sum = part.fold([&](int i) { return x[i] = power(i); }, Plus{});
    sums.store(part, {offset, is_capped() ? capped_sum : sum});
    // The logarithm gives each exponent back, in fewer steps than a second power takes.
    if (__builtin_expect(moments.data != nullptr && !is_capped(), 0)) {
      const auto moment = [&](int i) { return x[i] * logarithm_to_base_two(x[i] + kLeastNormal); };
      moments.store(part, fmaf(-p.lift, sum, part.fold(moment, Plus{})) / p.to_exponent);
    }
  }
};

template <class T>
void run_loss(const Product& product, const CrossEntropy& loss, Context& context) {
  // bf16 could go further, but the products with it and with its reciprocal need room too.
  constexpr float kReach = std::is_same_v<T, __half> ? 0 : 30;
  const gemm::Problem& logits = product.problem;
  Launcher launcher(product, Exponentiate<T>::kTraits, {}, context);
  const auto rows = static_cast<unsigned>(logits.size.row);
  const int64_t partials = launcher.spans() * rows;
  const auto partials_if = [&](bool is_wanted) {
    return is_wanted ? context.allocate_array<float>(partials) : nullptr;
  };
  const LossParams shared{
      .loss = loss,
      .targets = context.allocate_array<RowTarget>(rows),
      .sums = context.allocate_array<SpanSum>(partials),
      .logit_sums = partials_if(loss.label_smoothing > 0 || loss.entropies != nullptr),
      .moments = partials_if(loss.entropies != nullptr),
      .rows = static_cast<int>(rows),
      .cols = static_cast<int>(logits.size.col),
      .spans = static_cast<int>(launcher.spans()),
      .vectors_per_span = Divisor(launcher.span_cols() / kVectorSize<T>),
      .inverse_softcap = loss.softcap > 0 ? 1 / loss.softcap : 0,
      .reach = kReach / loss.inverse_temperature,
      .lift = -std::log2(loss.gradient_unit),
      .to_exponent = float{activations::kLog2E} * loss.inverse_temperature,
      .temperature = 1 / loss.inverse_temperature};
  const RowParams params{shared,
                         logits.a.view,
                         logits.b.view,
                         logits.output.bias,
                         logits.output.out,
                         static_cast<int>(logits.k())};
  launch(target_kernel<T>, {ceil_div(rows, kRowWarps), kRowThreads}, params, context);
  launcher.run<T>(Exponentiate<T>{shared,
                                  {shared.targets},
                                  {shared.sums, rows},
                                  {shared.logit_sums, rows},
                                  {shared.moments, rows}});
  launch(loss_kernel<T>, {ceil_div(rows, kLossRows), kRowThreads}, params, context);
}

void cross_entropy(Product logits, const CrossEntropy& loss, Context& context) {
  // The plan, and so the loss's bits, must be the same with and without a gradient.
  Output& output = logits.problem.output;
  const DType dtype = logits.problem.a.view.dtype;
  const int64_t pitch = round_up(logits.problem.size.col, kLineBytes / size_of(dtype));
  output.out = {output.out.data, dtype, {.row = pitch, .col = 1}};
  output.pads_rows = true;
  visit_floating(dtype, [&]<class T>(Type<T>) {
    if constexpr (!std::is_same_v<T, double>) run_loss<T>(logits, loss, context);
  });
}

}  // namespace torch_ext::blocks
