// The loss's kernels before and after the product, which work on whole rows.
#pragma once

#include "kernels/blocks/loss.h"
#include "kernels/core/activation.cuh"
#include "kernels/core/divisor.h"
#include "kernels/core/launch.cuh"
#include "kernels/epilogues/operations.cuh"

namespace torch_ext::blocks {

using epilogues::Larger;
using epilogues::over_lanes;
using epilogues::Plus;

struct alignas(8) RowTarget {
  // Capped, if logits are. A row without a class is zeros, and has that of column 0.
  float logit;
  int col;

  // What the row's exponentials are relative to, where they fit.
  TX_DEVICE float reference() const { return logit < -kLargest ? -kLargest : logit; }

 private:
  static constexpr float kLargest = std::numeric_limits<float>::max();
};

// What a span stored in a row is exp((logit - offset) / temperature) / gradient_unit, and 0 for the
// target.
struct alignas(8) SpanSum {
  float offset, sum;
};

struct LossParams {
  CrossEntropy loss;
  RowTarget* targets;
  // [span][row]. The logits are added up only for label smoothing and the statistics, and the
  // stored values times (logit - offset) only for those.
  SpanSum* sums;
  float *logit_sums, *moments;
  int rows, cols, spans;
  Divisor vectors_per_span;
  float inverse_softcap;
  // How far a span's logits may lie above the reference, and log2(1 / gradient_unit).
  float reach, lift;
  // What a logit is multiplied by for a power of two, and its temperature.
  float to_exponent, temperature;

  TX_DEVICE float capped(float logit) const {
    return loss.softcap * tanhf(logit * inverse_softcap);
  }
  TX_DEVICE float slope_at(float capped_logit) const {
    const float tanh = capped_logit * inverse_softcap;
    return fmaxf(fmaf(-tanh, tanh, 1), 0);
  }
};

struct RowParams {
  LossParams shared;
  MatrixView input, weight, bias, out;
  int k;
};

inline constexpr int kRowWarps = 4;
inline constexpr int kRowThreads = kRowWarps * kWarpSize;
// Their span sums fill a sector of L2.
inline constexpr int kLossRows = 4;

// Over the threads of each of a block's rows.
template <class Combine>
TX_DEVICE float over_spans(float value, Combine combine) {
  __shared__ float of_warp[kLossRows][kRowWarps];
  float* own = of_warp[threadIdx.x % kLossRows];
  value = over_lanes<kLossRows, kWarpSize>(value, combine);
  __syncthreads();
  if (lane_id() < kLossRows) own[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  static_assert(kRowWarps == 4);
  return combine(combine(own[0], own[1]), combine(own[2], own[3]));
}

// A warp for each row.
template <class T>
__global__ void __launch_bounds__(kRowThreads) target_kernel(const __grid_constant__ RowParams p) {
  constexpr int kSize = kVectorSize<T>;
  const CrossEntropy& loss = p.shared.loss;
  const int row = blockIdx.x * kRowWarps + threadIdx.x / kWarpSize;
  wait_for_previous_kernel();
  if (row >= p.shared.rows) return;
  const int target = loss.classes[row];
  const bool is_ignored = target == kNoRow;
  const int col = is_ignored ? 0 : target;
  const auto part = [&](const MatrixView& matrix, int at_row, int k) {
    const T* first = static_cast<const T*>(matrix.data) + matrix.stride.dot({0, 0, at_row, k});
    return convert_each<float>(load<kSize>(first, matrix.stride.col, p.k - k));
  };
  float logit = 0;
  for (int k = lane_id() * kSize; !is_ignored && k < p.k; k += kWarpSize * kSize) {
    const auto x = part(p.input, row, k);
    const auto w = part(p.weight, col, k);
#pragma unroll
    for (int i = 0; i < kSize; ++i) logit = fmaf(x[i], w[i], logit);
  }
  logit = over_lanes<1, kWarpSize>(logit, Plus{});
  if (lane_id() != 0) return;
  if (p.bias) logit += load_scalar<float>(p.bias.address({.col = col}), p.bias.dtype);
  if (loss.softcap > 0) logit = p.shared.capped(logit);
  p.shared.targets[row] = {logit, target};
  if (loss.is_top1 != nullptr) loss.is_top1[row] = is_ignored ? 0 : 1;
}

// x = x * exp(its span's offset - top) * factor - shift, by a whole block.
template <class T>
TX_DEVICE void rescale_row(const LossParams& p, int row, T* values, float top, float factor,
                           float shift) {
  constexpr int kInFlight = 4;
  Vector<T>* vectors = reinterpret_cast<Vector<T>*>(values);
  const int count = ceil_div(p.cols, kVectorSize<T>);
  for (int first = threadIdx.x; first < count; first += kInFlight * kRowThreads) {
    Vector<T> loaded[kInFlight];
    float offsets[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (const int at = first + i * kRowThreads; at < count) {
        loaded[i] = vectors[at];
        offsets[i] = p.sums[int64_t{at / p.vectors_per_span} * p.rows + row].offset;
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (const int at = first + i * kRowThreads; at < count) {
        const float scale = __expf((offsets[i] - top) * p.loss.inverse_temperature) * factor;
        const auto x = widen(loaded[i]);
        vectors[at] = narrow<T>(
            make_fragment<kVectorSize<T>>([&](int e) { return fmaf(x[e], scale, -shift); }));
      }
    }
  }
}

// Adds up the spans of a few rows, and puts in the targets' gradients.
template <class T>
__global__ void __launch_bounds__(kRowThreads)
    loss_kernel(const __grid_constant__ RowParams params) {
  constexpr int kStep = kRowThreads / kLossRows;
  const LossParams& p = params.shared;
  const float smoothing = p.loss.label_smoothing;
  const float unit = p.loss.gradient_unit;
  const int first_row = blockIdx.x * kLossRows;
  const bool speaks = threadIdx.x < min(kLossRows, p.rows - first_row);
  const int row = min(first_row + static_cast<int>(threadIdx.x % kLossRows), p.rows - 1);
  wait_for_previous_kernel();
  const RowTarget target = p.targets[row];
  const bool counts = target.col != kNoRow;
  const bool has_statistics = p.moments != nullptr;
  const float inverse_temperature = p.loss.inverse_temperature;
  // The product may have left out such a row.
  const int spans = counts ? p.spans : 0;

  float top = target.reference();
#pragma unroll 4
  for (int64_t span = threadIdx.x / kLossRows; span < spans; span += kStep) {
    top = fmaxf(top, p.sums[span * p.rows + row].offset);
  }
  top = over_spans(top, Larger{});
  float others = 0;
  float logits = 0;
  float moment = 0;
#pragma unroll 4
  for (int64_t span = threadIdx.x / kLossRows; span < spans; span += kStep) {
    const int64_t at = span * p.rows + row;
    const SpanSum part = p.sums[at];
    const float weight = expf((part.offset - top) * inverse_temperature);
    others += part.sum * weight;
    if (p.logit_sums != nullptr) logits += p.logit_sums[at];
    if (has_statistics) {
      const float own = fmaf(part.offset - top, part.sum, p.moments[at]);
      moment += weight > 0 ? own * weight : 0;
    }
  }
  others = over_spans(others, Plus{}) * unit;
  if (p.logit_sums != nullptr) logits = over_spans(logits, Plus{}) / p.cols;
  const float below_top = (target.logit - top) * inverse_temperature;
  const float total = others + expf(below_top);
  const float log_total = log1pf(others + expm1f(below_top));
  float loss = log_total - (1 - smoothing) * below_top;
  if (smoothing > 0) loss += smoothing * (top - logits);
  if (speaks) p.loss.losses[row] = counts ? loss : 0;
  if (has_statistics) {
    moment = over_spans(moment, Plus{}) * unit * inverse_temperature;
    if (expf(below_top) > 0) moment += expf(below_top) * below_top;
    const float entropy = log_total - moment / total;
    if (speaks) p.loss.entropies[row] = !counts || entropy < 0 ? 0 : entropy;
    if (speaks) p.loss.mean_logits[row] = counts ? logits * inverse_temperature : 0;
  }
  if (!params.out) return;

  // In bf16 the usual row stays as it is, with all of its spans on the same offset.
  const bool normalises = counts && (unit != 1 || below_top != 0 || smoothing > 0);
  const float shift = smoothing / p.cols / unit;
  const auto values_of = [&](int at) {
    return reinterpret_cast<T*>(params.out.address({.row = at}));
  };
  for (int i = 0; i < min(kLossRows, p.rows - first_row); ++i) {
    const auto of_row = [i](auto value) { return __shfl_sync(kAllLanes, value, i); };
    if (of_row(int{normalises}) == 0) continue;
    rescale_row(p, first_row + i, values_of(first_row + i), of_row(top), 1 / of_row(total), shift);
  }
  __syncthreads();
  if (!speaks) return;
  p.loss.row_factors[row] = !counts ? 0 : normalises ? 1 : 1 / total;
  float own = normalises ? (smoothing - others / total) / unit - shift : -others;
  if (p.loss.softcap > 0) own *= p.slope_at(target.logit);
  if (counts) values_of(row)[target.col] = convert<T>(own);
}

}  // namespace torch_ext::blocks
