#include "kernels/epilogues/launcher.h"

#include <utility>

#include "kernels/gemm/cost.h"
#include "kernels/gemm/hopper/run.h"
#include "kernels/gemm/pack.h"
#include "kernels/gemm/segments.h"

namespace torch_ext::epilogues {

namespace hopper = gemm::hopper;

namespace {

// In multiples of the least. Larger ones gain little, and without a result they are scratch memory.
constexpr int64_t kLargestBlock = 16;

MatrixView from_col(MatrixView matrix, int64_t col) {
  if (matrix) matrix.data = matrix.address({.col = col});
  return matrix;
}

gemm::Operand rows_of(gemm::Operand operand, int64_t first, int64_t count) {
  operand.needed_k_major = operand.k_major();
  operand.view.data = operand.view.address({.row = first});
  operand.size.row = count;
  if (gemm::Scales& scales = operand.scales; scales.by_blocks) {
    scales.view.data = scales.view.address({.row = first / gemm::kScaleBlock});
  }
  return operand;
}

}  // namespace

Tile::Tile(const MatrixView& view)
    : data(view.data),
      row_bytes(static_cast<unsigned>(view.stride.row * size_of(view.dtype))),
      col_step(static_cast<int>(view.stride.col)) {
  if (const int64_t bytes = view.stride.row * size_of(view.dtype); bytes > UINT32_MAX) {
    throw std::length_error(
        "torch_ext: expected a row of a block's values to take under 4 GiB, got " +
        std::to_string(bytes) + " bytes");
  }
}

Launcher::Launcher(Product product, const Traits& traits, std::initializer_list<MatrixView> tiles,
                   Context& context)
    : product_(std::move(product)), traits_(traits), context_(context) {
  const auto is_aligned = [&](const MatrixView& x) { return !x || x.has_aligned_rows(cols()); };
  MatrixView& out = product_.problem.output.out;
  if (const DType dtype = product_.problem.a.view.dtype; !is_fp8(dtype)) out.dtype = dtype;
  has_aligned_tiles_ = std::ranges::all_of(tiles, is_aligned) && is_aligned(out);
  if (const auto& factors = product_.factors) {
    const int64_t offsets = factors->first_col[0] | factors->first_col[1];
    has_aligned_tiles_ &=
        factors->col_step == 1 && offsets * size_of(out.dtype) % kVectorBytes == 0;
  }
  plan_ = plan_fused();
}

int64_t Launcher::cols() const {
  return product_.factors ? product_.factors->cols : product_.problem.size.col;
}

int Launcher::span_cols() const {
  if (plan_ && !traits_.rounds) return plan_->tile_cols();
  const int vector = kVectorBytes / size_of(product_.problem.a.view.dtype);
  return vector * traits_.lanes_in_a_pass() / (plan_ ? traits_.factors : 1);
}

// Each tile has the same columns of both factors.
gemm::Problem Launcher::fused_problem() const {
  gemm::Problem problem = product_.problem;
  Output& output = problem.output;
  if (traits_.rounds) output.out = {.dtype = output.out.dtype};
  if (product_.groups) hopper::orient_for_groups(problem, *product_.groups);
  if (!product_.factors) return problem;
  const auto [first, second] = product_.factors->first_col;
  const gemm::Operand& b = problem.b;
  problem.b = b.segments.empty()
                  ? gemm::paired(rows_of(b, first, cols()), rows_of(b, second, cols()))
                  : gemm::paired(b.segments[0], b.segments[1]);
  problem.size.col = problem.b.size.row;
  output.bias = from_col(output.bias, first);
  output.bias.stride.inner = (second - first) * output.bias.stride.col;
  return problem;
}

// Which outputs are wanted plays no part, as that must not change the bits.
std::optional<gemm::Plan> Launcher::plan_fused() const {
  const auto& [problem, forced, groups, factors, is_done, needs_pass, sums_bytes, planned_rows,
               terms] = product_;
  const DType dtype = problem.a.view.dtype;
  const bool has_whole_lines =
      has_aligned_tiles_ && (problem.output.pads_rows || cols() * 2 % kLineBytes == 0);
  if (is_done || needs_pass || problem.k() == 0 || size_of(dtype) > 2 ||
      !(groups ? traits_.grouped : traits_.dense) || (traits_.rounds && !has_whole_lines) ||
      gemm::path_for(dtype, false, forced, context_) != gemm::Path::Hopper) {
    return std::nullopt;
  }
  gemm::Shape shape = groups ? hopper::grouped_shape(fused_problem(), *groups, context_)
                             : hopper::shape_of(fused_problem(), /*split_k=*/1, context_);
  if (planned_rows > 0) shape.m = planned_rows;
  shape.has_tile = traits_.has_tile;
  shape.may_gather = groups.has_value();
  shape.keeps_operands = shape.out_by_vector = true;
  // FP8's main loop needs both consumers to keep the tensor cores busy.
  shape.long_epilogue = !is_fp8(dtype);
  // Without inputs, a step costs about as much as a plain store through the staging buffers.
  shape.smooth_activation = traits_.tiles_in > 0;
  shape.c_bytes = 2 * traits_.tiles_in;
  const gemm::Plan plan = gemm::choose_plan(shape, forced);
  if (groups || !traits_.rounds) return plan;
  if (forced.plan) return plan == *forced.plan ? std::optional(plan) : std::nullopt;

  // The fused kernel has few tiles and cannot split K, so a small product may be faster without it.
  gemm::Shape plain = hopper::shape_of(problem, 0, context_);
  plain.out_by_vector = true;
  const int64_t tiles = traits_.factors + traits_.tiles_in + traits_.tiles_out;
  const double apart =
      gemm::estimate_time(plain, gemm::choose_plan(plain)) +
      gemm::estimate_pass(plain, static_cast<double>(2 * tiles * problem.size.row * cols()));
  return gemm::estimate_time(shape, plan) <= apart ? std::optional(plan) : std::nullopt;
}

Placement Launcher::placement_of(const MatrixView& product) const {
  Placement placement{.rows = static_cast<int>(product_.problem.size.row),
                      .cols = static_cast<int>(cols()),
                      .factors = {product},
                      .has_aligned_tiles = has_aligned_tiles_};
  if (const auto& factors = product_.factors) {
    for (const int i : {0, 1}) {
      placement.factors[i] = from_col(product, factors->first_col.at(i));
      placement.factors[i].col_step = factors->col_step;
    }
  }
  return placement;
}

void Launcher::run_dense(const Launch<hopper::DenseParams>& launch) {
  gemm::Problem problem = gemm::with_terms(fused_problem(), product_.terms);
  gemm::pack_operands(problem, !problem.a.is_aligned(), !problem.b.is_aligned(), context_);
  hopper::for_each_launch(problem, plan_.value(), context_, launch);
}

hopper::GroupedParams Launcher::prepare_grouped() {
  std::vector<gemm::Term> terms = product_.terms;
  if (!terms.empty() && product_.factors) {
    const auto [a, b] = terms[0];
    const auto [first, second] = product_.factors->first_col;
    terms = {{a, rows_of(b, first, cols())}, {a, rows_of(b, second, cols())}};
  }
  return hopper::prepare_grouped(gemm::with_terms(fused_problem(), terms), product_.groups.value(),
                                 plan_.value(), context_);
}

void Launcher::run_passes(const MatrixView& room, const Launch<Placement>& launch) {
  if (!traits_.rounds) return run_passes_on_sums(launch);
  gemm::Problem& problem = product_.problem;
  MatrixView& out = problem.output.out;
  problem.output.pads_rows = false;
  if (!out) {
    const bool fits = room && room.has_plain_rows(problem.size) && room.stride.col <= 1;
    out = fits ? room
               : allocate_matrix(problem.size, out.dtype, kLineBytes, context_, /*is_result=*/true);
  }
  if (product_.groups && !product_.is_done) {
    gemm::run_grouped(problem, *product_.groups, product_.forced, context_, product_.terms);
  } else if (!product_.is_done) {
    gemm::run_adapted(problem, product_.terms, product_.forced, context_);
  }
  launch(placement_of(out));
}

// The sums are wider than the result, so only a block of them is in memory at a time. Small blocks
// cost time, so a block lies in the result's later columns while those have room. The blocks are
// the same without a result, as that must not change the bits.
void Launcher::run_passes_on_sums(const Launch<Placement>& launch) {
  const gemm::Problem& whole = product_.problem;
  const MatrixView& out = whole.output.out;
  const DType wide = out.dtype == DType::Double ? DType::Double : DType::Float;
  const int growth = size_of(wide) / size_of(out.dtype);
  const int64_t span = span_cols();
  const int64_t fewest =
      std::max<int64_t>(product_.sums_bytes / size_of(wide) / whole.size.row / span, 1);
  Coord size = whole.size;
  for (int64_t first = 0; first < cols(); first += size.col) {
    const int64_t fitting = (cols() - first) / span / (1 + growth);
    size.col = std::min(std::clamp(fitting, fewest, kLargestBlock * fewest) * span, cols() - first);
    context_.with_own_scratch([&] {
      const bool has_room = fitting >= fewest && out && has_aligned_tiles_;
      const MatrixView sums =
          has_room ? MatrixView{from_col(out, first + size.col).data,
                                wide,
                                {.row = out.stride.row / growth, .col = 1}}
                   : allocate_matrix(size, wide, kLineBytes, context_, /*is_result=*/true);
      const Output output{.out = sums, .bias = from_col(whole.output.bias, first)};
      // The pass reads every row.
      gemm::Operand a = whole.a;
      a.limit = {};
      gemm::run({size, a, rows_of(whole.b, first, size.col), output, whole.allow_tf32},
                {.forced = product_.forced}, context_);
      Placement placement = placement_of(from_col(sums, -first));
      placement.result = out;
      placement.first_col = static_cast<int>(first);
      placement.cols = static_cast<int>(first + size.col);
      launch(placement);
    });
  }
}

}  // namespace torch_ext::epilogues
