#include "ops/products/cpu_dots.h"

#include <ATen/OpMathType.h>
#include <ATen/Parallel.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>

#include <bit>

#include "kernels/core/common.h"

#ifdef __x86_64__
#define TX_WITH_AVX2 __attribute__((target_clones("arch=x86-64-v3", "default")))
#else
#define TX_WITH_AVX2
#endif

namespace torch_ext::ops {
namespace {

// A dot product has this many running sums.
constexpr int64_t kLanes = 8;
// A task multiplies a block of rows, which stays in cache, by a few columns.
constexpr int64_t kTaskRows = 64;
constexpr int kTaskCols = 4;
// So much of K is widened at a time. Short sums also keep the rounding error small.
constexpr int64_t kChunk = 1024;

struct DotTask {
  at::ScalarType dtype;
  const void* rows;  // Wide, contiguous, and padded with zeros to whole lanes.
  const void* cols;
  void* out;
  int64_t row_count, col_count, k, col_stride, out_stride;
};

// c10's conversion branches, and so stays scalar.
C10_ALWAYS_INLINE float widen(const at::Half& value) {
  const uint32_t bits = value.x;
  const uint32_t exponent = bits & 0x7c00U;
  const uint32_t is_subnormal = -uint32_t{exponent == 0};
  const uint32_t rebias = 0x38000000U + (-uint32_t{exponent == 0x7c00U} & 0x38000000U);
  const uint32_t normal = ((bits & 0x7fffU) << 13) + rebias;
  const auto subnormal =
      std::bit_cast<uint32_t>(static_cast<float>(static_cast<int>(bits & 0x3ffU)) * 0x1p-24F);
  return std::bit_cast<float>((normal & ~is_subnormal) | (subnormal & is_subnormal) |
                              (bits & 0x8000U) << 16);
}

template <class T>
C10_ALWAYS_INLINE at::opmath_type<T> widen(const T& value) {
  return value;
}

template <class Wide>
using Columns = std::array<std::array<Wide, kChunk>, kTaskCols>;

// Adds the dot products of kRows rows with the columns to `out`. Each has the same bits for any
// kRows.
template <int kRows, class Wide>
C10_ALWAYS_INLINE void add_dots(const Wide* rows, int64_t pitch, const Columns<Wide>& cols,
                                int64_t length, Wide* out, const DotTask& task) {
  using Lanes [[gnu::vector_size(kLanes * sizeof(Wide)), gnu::aligned(sizeof(Wide))]] = Wide;
  Lanes sums[kRows][kTaskCols] = {};  // NOLINT: std::array would drop the attributes.
  for (int64_t i = 0; i < length; i += kLanes) {
#pragma GCC unroll 8
    for (int pair = 0; pair < kRows * kTaskCols; ++pair) {
      const int r = pair / kTaskCols;
      const int j = pair % kTaskCols;
      sums[r][j] += *reinterpret_cast<const Lanes*>(rows + r * pitch + i) *
                    *reinterpret_cast<const Lanes*>(&cols[j][i]);
    }
  }
#pragma GCC unroll 8
  for (int pair = 0; pair < kRows * kTaskCols; ++pair) {
    const Lanes x = sums[pair / kTaskCols][pair % kTaskCols];
    if (pair % kTaskCols >= task.col_count) continue;
    out[pair / kTaskCols * task.out_stride + pair % kTaskCols] +=
        ((x[0] + x[4]) + (x[2] + x[6])) + ((x[1] + x[5]) + (x[3] + x[7]));
  }
}

template <class T>
C10_ALWAYS_INLINE void run_dots_as(const DotTask& task) {
  using Wide = at::opmath_type<T>;
  const int64_t pitch = round_up(task.k, kLanes);
  alignas(64) Columns<Wide> cols;
  for (int64_t begin = 0; begin < task.k; begin += kChunk) {
    const int64_t count = std::min(kChunk, task.k - begin);
    const int64_t padded = round_up(count, kLanes);
    for (int64_t j = 0; j < kTaskCols; ++j) {
      const T* col = static_cast<const T*>(task.cols) +
                     std::min(j, task.col_count - 1) * task.col_stride + begin;
      for (int64_t i = 0; i < count; ++i) cols[j][i] = widen(col[i]);
      std::fill(cols[j].data() + count, cols[j].data() + padded, Wide{0});
    }
    for (int64_t r = 0; r < task.row_count; r += 2) {
      const Wide* rows = static_cast<const Wide*>(task.rows) + r * pitch + begin;
      Wide* out = static_cast<Wide*>(task.out) + r * task.out_stride;
      if (r + 1 < task.row_count) {
        add_dots<2>(rows, pitch, cols, padded, out, task);
      } else {
        add_dots<1>(rows, pitch, cols, padded, out, task);
      }
    }
  }
}

TX_WITH_AVX2 void run_dots(const DotTask& task) {
  if (task.dtype == at::kHalf) return run_dots_as<at::Half>(task);
  if (task.dtype == at::kBFloat16) return run_dots_as<at::BFloat16>(task);
  return task.dtype == at::kFloat ? run_dots_as<float>(task) : run_dots_as<double>(task);
}

char* address_of(const Tensor& batches, int64_t batch, int64_t row) {
  const int64_t offset = batch * batches.stride(0) + row * batches.stride(1);
  return static_cast<char*>(const_cast<void*>(batches.const_data_ptr())) +
         offset * batches.element_size();
}

}  // namespace

Tensor multiply_by_dots(const Tensor& a, const Tensor& b, at::IntArrayRef shape) {
  const int64_t k = a.size(-1);
  const at::ScalarType wide = at::toOpMathType(a.scalar_type());
  Tensor result = at::empty(shape, a.options().dtype(wide)).zero_();
  if (k == 0) return result;
  // As [batch, rows, K]. With one b for all of them, the batches of a are just more rows.
  const auto batches_of = [&](const Tensor& operand) {
    if (b.dim() == 2) return operand.reshape({1, -1, k});
    c10::DimVector full(shape);
    full.end()[-2] = operand.size(-2);
    full.back() = k;
    return operand.expand(full).reshape({-1, operand.size(-2), k});
  };
  const Tensor rows =
      at::constant_pad_nd(batches_of(a.to(wide)), {0, round_up(k, kLanes) - k}).contiguous();
  const Tensor cols = batches_of(b.stride(-2) == 1 ? b.mT() : b.mT().contiguous());
  const int64_t m = rows.size(1);
  const int64_t n = cols.size(1);
  const Tensor out = result.view({-1, m, n});

  const int64_t col_tasks = ceil_div(n, kTaskCols);
  const int64_t tasks_per_batch = ceil_div(m, kTaskRows) * col_tasks;
  const int64_t grain = ceil_div(int64_t{1} << 16, std::min(m, kTaskRows) * kTaskCols * k);
  at::parallel_for(0, out.size(0) * tasks_per_batch, grain, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t batch = task / tasks_per_batch;
      const int64_t row = task % tasks_per_batch / col_tasks * kTaskRows;
      const int64_t col = task % col_tasks * kTaskCols;
      run_dots({b.scalar_type(), address_of(rows, batch, row), address_of(cols, batch, col),
                address_of(out, batch, row) + col * out.element_size(),
                std::min(kTaskRows, m - row), std::min<int64_t>(kTaskCols, n - col), k,
                cols.stride(1), n});
    }
  });
  return result;
}

}  // namespace torch_ext::ops
