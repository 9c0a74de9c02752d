// What a scheduler tells the rest of the kernel.
#pragma once

#include <limits>

#include "kernels/core/common.h"

namespace torch_ext::gemm {

// The blocks that share their loads. A block's rank counts down the cluster's rows first.
struct Cluster {
  int rows, cols;

  TX_HOST_DEVICE int size() const { return rows * cols; }

  // Clusters and their sides hold 1, 2 or 4 blocks, and half of such a number is its logarithm.
  TX_HOST_DEVICE int index_of(int block) const { return block >> size() / 2; }
  TX_HOST_DEVICE int rank_of(int block) const { return block & (size() - 1); }
  TX_HOST_DEVICE int row_of(int rank) const { return rank & (rows - 1); }
  TX_HOST_DEVICE int col_of(int rank) const { return rank >> rows / 2; }
};

// How much of one side of a product is in use, where only the device knows that. Of the result's
// rows or columns, those past the next multiple of 64 may stay unwritten. Of the sum, the products
// up to that multiple must be zeros, and the others are not read.
struct Limit {
  enum class Side : int { Rows, Cols, Sum };

  // Null for none. The side starts at `first` of what it counts.
  const int* count = nullptr;
  int first = 0;
  Side side = Side::Rows;
  // With fewer or more in use, the product writes nothing. So several can be launched for one
  // result, each with the plan for its own sizes.
  int least = std::numeric_limits<int>::min(), most = std::numeric_limits<int>::max();

  static constexpr int kStep = 64;

  TX_HOST_DEVICE explicit operator bool() const { return count != nullptr; }
  TX_HOST_DEVICE bool is_off() const { return *count - first < least || *count - first > most; }
  // In whole steps.
  TX_HOST_DEVICE int used() const {
    return is_off() || *count <= first ? 0 : (*count - first + kStep - 1) & -kStep;
  }
  // Of a tile with this corner.
  TX_HOST_DEVICE bool leaves_out(int row, int col) const {
    return side == Side::Sum ? is_off() : (side == Side::Rows ? row : col) >= used();
  }
};

// A tile's matrix in the two batch dimensions, and its first row and column.
struct TileOrigin {
  int outer, inner, row, col;
};

// What one block multiplies next. The blocks of a cluster get the same k blocks.
struct alignas(16) WorkTile {
  static constexpr int kWhole = -1;

  TileOrigin origin;
  // Nothing is stored from here on.
  int row_end, col_end;
  // Which partial in the workspace takes the sums, or kWhole if they go through the epilogue.
  int partial;
  // The block has no more work if this is 0.
  int k_blocks;
  // The k blocks are taken from `k_first` to the end, and then from `k_begin`.
  int k_begin, k_first;
  // Not 0 if no tile follows, which lets the readers leave without waiting for an empty one.
  int is_last = 0;
  // Not 0 if the scheduler wants to hear when this tile's loads start.
  int reports_start = 0;

  TX_HOST_DEVICE explicit operator bool() const { return k_blocks > 0; }
  TX_HOST_DEVICE int k_end() const { return k_begin + k_blocks; }
};

}  // namespace torch_ext::gemm
