// The norms and rotary on the CPU. A row is widened into a buffer, so any mix of types is one loop.
#include <ATen/Dispatch.h>
#include <ATen/Parallel.h>

#include <numeric>
#include <span>

#include "ops/rows/norm.h"
#include "ops/rows/rotary.h"

namespace torch_ext::ops {
namespace {

// The fewest values that are worth a task.
constexpr int64_t kRowGrain = 32768;
// The rows whose gradients of the weight are added up first. No count of threads changes the bits.
constexpr int64_t kRowsOfPartial = 64;

// One row of each tensor that broadcasts to `shape`, in all dimensions but the last.
class RowCursor {
 public:
  RowCursor(at::IntArrayRef shape, int64_t row)
      : sizes_(shape.slice(0, shape.size() - 1)), index_(sizes_.size()) {
    for (size_t dim = sizes_.size(); dim-- > 0; row /= sizes_[dim]) index_[dim] = row % sizes_[dim];
  }

  void advance() {
    for (size_t dim = sizes_.size(); dim-- > 0;) {
      if (++index_[dim] < sizes_[dim]) return;
      index_[dim] = 0;
    }
  }

  template <class Real>
  void load(const Tensor& tensor, std::vector<Real>& row) const {
    with_row(tensor, tensor.const_data_ptr(), [&](const auto* from, auto stride) {
      for (int64_t i = 0; i < std::ssize(row); ++i) row[i] = static_cast<Real>(from[i * stride]);
    });
  }

  template <class Real>
  void store(const Tensor& tensor, const std::vector<Real>& row) const {
    if (!tensor.defined()) return;
    with_row(tensor, tensor.mutable_data_ptr(), [&]<class T>(T* to, auto stride) {
      for (int64_t i = 0; i < std::ssize(row); ++i) to[i * stride] = static_cast<T>(row[i]);
    });
  }

 private:
  template <class Void>
  void with_row(const Tensor& tensor, Void* data, auto visit) const {
    const at::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
    int64_t offset = 0;
    for (size_t back = 2; back <= sizes.size(); ++back) {
      const size_t dim = sizes.size() - back;
      if (sizes[dim] > 1) offset += index_[index_.size() + 1 - back] * strides[dim];
    }
    AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, tensor.scalar_type(), "row", [&] {
      using T = std::conditional_t<std::is_const_v<Void>, const scalar_t, scalar_t>;
      T* first = static_cast<T*>(data) + offset;
      strides.back() == 1 ? visit(first, std::integral_constant<int64_t, 1>())
                          : visit(first, strides.back());
    });
  }

  c10::DimVector sizes_, index_;
};

template <class Real>
std::vector<Real> vector_of(const Tensor& tensor, int64_t cols, Real absent, double offset = 0) {
  std::vector<Real> values(cols, absent);
  if (tensor.defined()) RowCursor({cols}, 0).load(tensor, values);
  for (Real& x : values) x += static_cast<Real>(offset);
  return values;
}

// In lanes that the compiler turns into vectors, which are emptied before their error grows.
template <class Real>
Real mean_of(int64_t count, auto term) {
  constexpr int64_t kLanes = 16, kRun = 1024;
  double total = 0;
  int64_t i = 0;
  while (i + kLanes <= count) {
    std::array<Real, kLanes> lanes{};
    for (const int64_t end = std::min(count, i + kRun); i + kLanes <= end; i += kLanes) {
#pragma omp simd
      for (int64_t lane = 0; lane < kLanes; ++lane) lanes[lane] += term(i + lane);
    }
    for (const Real sum : lanes) total += sum;
  }
  for (; i < count; ++i) total += term(i);
  return static_cast<Real>(total / static_cast<double>(count));
}

// Gives the factor that it applied.
template <class Real>
Real normalise(std::vector<Real>& x, const NormOptions& options) {
  if (options.centers) {
    const Real mean = mean_of<Real>(std::ssize(x), [&](int64_t i) { return x[i]; });
    for (Real& value : x) value -= mean;
  }
  const Real variance = mean_of<Real>(std::ssize(x), [&](int64_t i) { return x[i] * x[i]; });
  const Real scale = 1 / std::sqrt(variance + static_cast<Real>(options.eps));
  for (Real& value : x) value *= scale;
  return scale;
}

// Calls task(cursor, rows) for runs of rows, side by side.
void for_rows(const Tensor& tensor, auto task) {
  const int64_t cols = tensor.size(-1);
  at::parallel_for(
      0, tensor.numel() / cols, ceil_div(kRowGrain, cols),
      [&](int64_t begin, int64_t end) { task(RowCursor(tensor.sizes(), begin), end - begin); });
}

template <class Real>
void norm_rows(const Norm& args, const variable_list& outputs) {
  const int64_t cols = args.input.size(-1);
  const auto weight = vector_of<Real>(args.weight, cols, 1, args.options.offset);
  const auto bias = vector_of<Real>(args.bias, cols, 0);
  for_rows(args.input, [&](RowCursor row, int64_t rows) {
    std::vector<Real> x(cols), residual(args.residual.defined() ? cols : 0);
    for (; rows > 0; --rows, row.advance()) {
      row.load(args.input, x);
      if (args.residual.defined()) {
        row.load(args.residual, residual);
        for (int64_t i = 0; i < cols; ++i) x[i] += residual[i];
        // The sum is normalised as it was rounded.
        row.store(outputs[1], x);
        row.load(outputs[1], x);
      } else if (args.second.is_given()) {
        row.store(outputs[1], x);
      }
      normalise(x, args.options);
      for (int64_t i = 0; i < cols; ++i) x[i] = x[i] * weight[i] + bias[i];
      row.store(outputs[0], x);
    }
  });
}

template <class Real>
void norm_backward_rows(const NormBackward& args, const variable_list& grads) {
  const int64_t cols = args.input.size(-1), rows = args.input.numel() / cols;
  const int64_t parts = ceil_div(rows, kRowsOfPartial);
  const auto weight = vector_of<Real>(args.weight, cols, 1, args.options.offset);
  // Each part's gradients of the weight, and then of the bias.
  std::vector<Real> partials(parts * 2 * cols);
  const auto run_parts = [&](int64_t begin, int64_t end) {
    std::vector<Real> x(cols), g(cols);
    RowCursor row(args.input.sizes(), begin * kRowsOfPartial);
    for (int64_t at = begin * kRowsOfPartial; at < std::min(rows, end * kRowsOfPartial); ++at) {
      row.load(args.input, x);
      row.load(args.grad, g);
      const Real scale = normalise(x, args.options);
      const std::span sums(&partials[at / kRowsOfPartial * 2 * cols], 2 * cols);
      for (int64_t i = 0; i < cols; ++i) sums[i] += g[i] * x[i];
      for (int64_t i = 0; grads[2].defined() && i < cols; ++i) sums[cols + i] += g[i];
      for (int64_t i = 0; i < cols; ++i) g[i] *= weight[i];
      const Real along = mean_of<Real>(cols, [&](int64_t i) { return g[i] * x[i]; });
      const Real mean =
          args.options.centers ? mean_of<Real>(cols, [&](int64_t i) { return g[i]; }) : 0;
      for (int64_t i = 0; i < cols; ++i) g[i] = scale * (g[i] - x[i] * along - mean);
      if (args.sum_grad.defined()) {
        row.load(args.sum_grad, x);
        for (int64_t i = 0; i < cols; ++i) g[i] += x[i];
      }
      row.store(grads[0], g);
      row.store(grads[3], g);
      row.advance();
    }
  };
  at::parallel_for(0, parts, ceil_div(kRowGrain, cols * kRowsOfPartial), run_parts);
  for (const int64_t which : {0, 1}) {
    std::vector<double> total(cols);
    for (int64_t part = 0; part < parts; ++part) {
      for (int64_t i = 0; i < cols; ++i) total[i] += partials[(2 * part + which) * cols + i];
    }
    RowCursor({cols}, 0).store(grads[1 + which], total);
  }
}

template <class Real>
void rotary_rows(const Rotary& args, const Tensor& result) {
  const int64_t rotated = args.cos.size(-1);
  for_rows(args.input, [&](RowCursor row, int64_t rows) {
    std::vector<Real> x(args.input.size(-1)), cos(rotated), sin(rotated);
    const auto rotate = [&](auto step, int64_t apart) {
      // The transpose takes each sine from the pair's other channel, with the other sign.
      const int64_t first = args.transposed ? apart : 0, second = apart - first;
      const Real sign = args.transposed ? -1 : 1;
#pragma omp simd
      for (int64_t pair = 0; pair < rotated / 2; ++pair) {
        const int64_t i = pair * step;
        const Real a = x[i], b = x[i + apart];
        x[i] = a * cos[i] - sign * b * sin[i + first];
        x[i + apart] = b * cos[i + apart] + sign * a * sin[i + second];
      }
    };
    for (; rows > 0; --rows, row.advance()) {
      row.load(args.input, x);
      row.load(args.cos, cos);
      row.load(args.sin, sin);
      args.interleaved ? rotate(std::integral_constant<int64_t, 2>(), 1)
                       : rotate(std::integral_constant<int64_t, 1>(), rotated / 2);
      row.store(result, x);
    }
  });
}

bool is_double(const Tensor& x) { return x.scalar_type() == at::kDouble; }

}  // namespace

void norm_cpu(const Norm& args, const variable_list& outputs) {
  (is_double(args.input) || is_double(outputs.back()) ? norm_rows<double>
                                                      : norm_rows<float>)(args, outputs);
}

void norm_backward_cpu(const NormBackward& args, const variable_list& grads) {
  (is_double(args.input) ? norm_backward_rows<double> : norm_backward_rows<float>)(args, grads);
}

void rotary_cpu(const Rotary& args, const Tensor& result) {
  const bool is_wide = is_double(args.input) || is_double(args.cos) || is_double(args.sin);
  // In the order of the result's memory.
  c10::DimVector dims(result.dim()), tables(result.sizes());
  std::iota(dims.begin(), dims.end(), 0);
  std::stable_sort(dims.begin(), dims.end() - 1,
                   [&](int64_t a, int64_t b) { return result.stride(a) > result.stride(b); });
  tables.back() = args.cos.size(-1);
  const Rotary ordered{args.input.permute(dims), args.cos.expand(tables).permute(dims),
                       args.sin.expand(tables).permute(dims), args.interleaved, args.transposed};
  (is_wide ? rotary_rows<double> : rotary_rows<float>)(ordered, result.permute(dims));
}

}  // namespace torch_ext::ops
