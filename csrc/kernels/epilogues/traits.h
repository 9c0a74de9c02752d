// What the launcher must know of an epilogue, and what it tells the kernels.
#pragma once

#include "kernels/gemm/plan.h"

namespace torch_ext::epilogues {

using gemm::kStripRows;

struct Traits {
  // It gets the product rounded to the operands' type, as a layer of PyTorch would store it. Or
  // else it gets the fp32 sums, and what it leaves of them is the product's result.
  bool rounds = true;
  // With 2 it gets the same columns of two products.
  int factors = 1;
  // The product may have a bias, and a result that is kept.
  bool is_layer = true;
  // Its operations on whole tiles, for the planner.
  int tiles_in = 0, tiles_out = 0;
  // What the Hopper kernel is compiled for. Any other product takes the pass.
  bool dense = true, grouped = false;
  gemm::TileFilter has_tile = gemm::block_tile;

  // A rounded product is taken a line at a time. Sums have longer spans, and so fewer partials.
  constexpr int lanes_in_a_pass() const { return rounds ? kLineBytes / kVectorBytes : kWarpSize; }
};

// A matrix of the product's size. It is absent without data.
struct Tile {
  void* data = nullptr;
  unsigned row_bytes = 0;
  int col_step = 1;

  Tile() = default;
  Tile(const MatrixView& view);  // NOLINT(google-explicit-constructor)
};

struct Placement {
  int rows, cols;
  // Where the factors lie for a pass, or where the Hopper kernel keeps them.
  Tile factors[2];
  // The rest is for a pass, which may have only some of the columns.
  Tile result;
  int first_col;
  bool has_aligned_tiles;
};

template <class E>
struct Params {
  E epilogue;
  Placement placement;
};

// A warp of a pass takes so many parts of rows.
inline constexpr int kPassParts = 4;
inline constexpr int kPassWarps = 4;

}  // namespace torch_ext::epilogues
