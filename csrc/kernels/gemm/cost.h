#pragma once

#include "kernels/gemm/correction.h"
#include "kernels/gemm/cost_constants.h"

namespace torch_ext::gemm {

inline constexpr int kSectorBytes = 32;

// Limits overlap imperfectly, so times combine by a norm, a little above the largest.
template <class... Times>
double overlapped(Times... times) {
  const auto square = [](double x) { return x * x; };
  return std::sqrt(std::sqrt(std::sqrt((square(square(square(times))) + ...))));
}

struct KBlockTimes {
  double tensor, loading, l2, total;
};

// In microseconds.
struct Times {
  double pack, start, worker, memory, finish;
  KBlockTimes k_block;
  // The busiest worker's k blocks and its tiles or partials, and the counts for the whole device.
  double k_blocks, items, active_blocks, tiles;
  // For taking more memory than the shape allows.
  double penalty = 0;
  double total = 0;
};

Times model_times(const Shape& shape, const Plan& plan, const CostConstants& cost = {});

inline constexpr size_t kFeatureCount = 56;
Features<kFeatureCount> features_of(const Shape& shape, const Plan& plan, const Times& times);

// The model's total, corrected.
double estimate_time(const Shape& shape, const Plan& plan);

// A product with smaller copies does not run in parts, which would be mostly launches.
inline constexpr double kLeastCopiedBytes = 4 << 20;
// The allocator may hand out a block that is up to 1 MiB too large.
inline constexpr double kAllocatorSlack = 2 << 20;

// The bytes that a plan takes beside the result. Partials that the caller asks for do not count.
struct Scratch {
  double copy_of_a, copy_of_b, partials;

  double copies() const { return copy_of_a + copy_of_b; }
  double total() const { return copies() + partials; }
};
Scratch scratch_of(const Shape& shape, const Plan& plan);

// Of a further kernel that streams so many bytes, on the shape's device.
double estimate_pass(const Shape& shape, double bytes, const CostConstants& cost = {});

}  // namespace torch_ext::gemm
