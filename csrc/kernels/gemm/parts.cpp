#include "kernels/gemm/parts.h"

#include "kernels/gemm/cost.h"

namespace torch_ext::gemm {
namespace {

// A cut at a multiple of this keeps tiles whole and addresses aligned.
constexpr int64_t kGranule = 128;
// A cut along the sum takes an fp32 value for each result.
constexpr int64_t kMostSums = 1 << 20;

Problem part_of(const Problem& whole, const Coord& first, const Coord& size, int64_t first_k,
                int64_t k) {
  const auto moved = [&](MatrixView view, const Coord& corner) {
    if (view) view.data = view.address(corner);
    if (size.outer == 1) view.stride.outer = 0;
    if (size.inner == 1) view.stride.inner = 0;
    return view;
  };
  Problem part = whole;
  part.size = size;
  part.a = {moved(whole.a.view, {first.outer, first.inner, first.row, first_k}), size, size.row, k};
  part.b = {moved(whole.b.view, {first.outer, first.inner, first.col, first_k}), size, size.col, k};
  const auto limit_from = [&](Limit limit, int64_t row) {
    const auto skipped = static_cast<int>(limit.side == Limit::Side::Sum ? first_k : row);
    limit.first += skipped;
    limit.least = std::max(limit.least, std::numeric_limits<int>::min() + skipped) - skipped;
    limit.most -= skipped;
    return limit;
  };
  part.a.limit = limit_from(whole.a.limit, first.row);
  part.b.limit = limit_from(whole.b.limit, first.col);
  Output& output = part.output;
  for (MatrixView* view : {&output.out, &output.c, &output.bias, &output.pre_activation}) {
    *view = moved(*view, first);
  }
  return part;
}

}  // namespace

std::optional<Cut> cut_for(const Problem& problem, const Shape& shape, const Plan& plan) {
  if (!shape.a.is_unaligned && !shape.b.is_unaligned) return std::nullopt;
  const Scratch scratch = scratch_of(shape, plan);
  if (scratch.total() + kAllocatorSlack <= shape.allowance()) return std::nullopt;
  const bool is_of_a = scratch.copy_of_a > scratch.copy_of_b;
  const Operand& packed = is_of_a ? problem.a : problem.b;
  // The model counts a broadcast operand once for each matrix.
  const auto bytes = static_cast<double>(packed.size.volume() * size_of(packed.view.dtype));
  // PyTorch copies an operand without plain rows too.
  if (scratch.copies() == 0 || bytes < kLeastCopiedBytes ||
      !packed.storage().has_plain_rows(packed.storage_size())) {
    return std::nullopt;
  }
  const auto half_of = [](int64_t size) { return size / 2 / kGranule * kGranule; };
  if (packed.size.outer > 1) return Cut{Axis::Outer, packed.size.outer / 2};
  if (packed.size.inner > 1) return Cut{Axis::Inner, packed.size.inner / 2};
  // The pass over those sums would write what a limit leaves out.
  if (shape.split_k == 0 && problem.size.volume() <= kMostSums && shape.k >= 2 * kGranule &&
      !problem.limit()) {
    return Cut{Axis::Sum, half_of(shape.k)};
  }
  // Where the copy has too few rows, a smaller result lets the parts cut the sum.
  const bool is_thin = packed.size.row < 2 * kGranule;
  if (is_thin && (shape.split_k > 0 || problem.size.volume() <= kMostSums)) return std::nullopt;
  const bool cuts_rows = is_of_a != is_thin;
  const int64_t side = cuts_rows ? problem.size.row : problem.size.col;
  if (side < 2 * kGranule) return std::nullopt;
  return Cut{cuts_rows ? Axis::Rows : Axis::Cols, half_of(side)};
}

std::array<Problem, 2> parts_of(const Problem& problem, const Cut& cut) {
  const int64_t k = problem.k();
  if (cut.axis == Axis::Sum) {
    return {part_of(problem, {}, problem.size, 0, cut.at),
            part_of(problem, {}, problem.size, cut.at, k - cut.at)};
  }
  const auto along = std::array{&Coord::outer, &Coord::inner, &Coord::row, &Coord::col}.at(
      static_cast<size_t>(cut.axis));
  Coord middle;
  Coord before = problem.size;
  Coord after = problem.size;
  middle.*along = before.*along = cut.at;
  after.*along -= cut.at;
  return {part_of(problem, {}, before, 0, k), part_of(problem, middle, after, 0, k)};
}

}  // namespace torch_ext::gemm
