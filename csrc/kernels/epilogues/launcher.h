// The one launcher of a product with an epilogue: fused in the Hopper kernel, or as any product
// followed by a pass.
#pragma once

#include "kernels/epilogues/traits.h"
#include "kernels/gemm/adapted.h"
#include "kernels/gemm/hopper/grouped.h"

namespace torch_ext::epilogues {

// Where two factors lie in a product's columns.
struct Factors {
  int64_t cols;
  std::array<int64_t, 2> first_col;
  int col_step = 1;
};

struct Product {
  // Its output has at most a bias, and `out` with the operands' type and any data, or none. With
  // pads_rows, the rows of every tile are padded to lines.
  gemm::Problem problem;
  gemm::Forced forced;
  // They cut the rows. Unless the product is done, that needs the Hopper kernel.
  std::optional<gemm::Groups> groups;
  std::optional<Factors> factors;
  // It lies in `out` already, rounded.
  bool is_done = false;
  // The epilogue has options that only its pass honours.
  bool needs_pass = false;
  // What a pass may take for sums beside an aligned result, but at least a span of each row.
  int64_t sums_bytes = int64_t{32} << 20;
  // If not 0, the fused kernel is chosen as for so many rows. Equal rows of two such products then
  // get the same bits.
  int64_t planned_rows = 0;
  // For a rounded product, as run_adapted or run_grouped takes them. They play no part in the plan.
  std::vector<gemm::Term> terms;
};

class Launcher {
 public:
  // `tiles` are those of the epilogue's operations. The product is not empty.
  Launcher(Product product, const Traits& traits, std::initializer_list<MatrixView> tiles,
           Context& context);

  // What an epilogue's partials are of.
  int span_cols() const;
  int64_t spans() const { return ceil_div(cols(), span_cols()); }
  int64_t strips() const { return ceil_div(product_.problem.size.row, kStripRows); }

  // In launcher.cuh. A rounded product without a place of its own may go to `room`, which is one of
  // the epilogue's outputs.
  template <class T, class E>
  void run(const E& epilogue, const MatrixView& room = {});

  // For FP8 operands, whose product is rounded to T, the type of `out`. They have no pass, so this
  // returns false, having done nothing, where the fused kernel does not serve or would not gain.
  template <class T, class Loop, class E>
  bool run_in_fp8(const E& epilogue);

 private:
  template <class Params>
  using Launch = std::function<void(const Params&)>;

  int64_t cols() const;
  gemm::Problem fused_problem() const;
  std::optional<gemm::Plan> plan_fused() const;
  Placement placement_of(const MatrixView& product) const;

  void run_dense(const Launch<gemm::hopper::DenseParams>& launch);
  gemm::hopper::GroupedParams prepare_grouped();
  void run_passes(const MatrixView& room, const Launch<Placement>& launch);
  void run_passes_on_sums(const Launch<Placement>& launch);

  Product product_;
  Traits traits_;
  Context& context_;
  bool has_aligned_tiles_;
  std::optional<gemm::Plan> plan_;
};

}  // namespace torch_ext::epilogues
