// From a consumer's accumulators to the result. Each warp works through its own pieces, in a
// loop that is not unrolled: the code stays small whatever the tile and the options.
#pragma once

#include "kernels/core/linear_scaling.cuh"
#include "kernels/gemm/hopper/mainloop.cuh"
#include "kernels/gemm/hopper/staging.cuh"

namespace torch_ext::gemm::hopper {

template <class T, int kRows, int kCols>
class Epilogue {
  static constexpr int kBlocks = kRows / kMmaRows;
  static constexpr int kPiecesPerRow = ceil_div(kCols, kPieceCols);
  using Tile = Accumulators<kRows, kCols>;

 public:
  TX_DEVICE Epilogue(const KernelParams& params, int consumer_warp)
      : params_(params), scaling_(params.output), warp_(consumer_warp) {}

  // Before the main loop, which then hides the latency of bias and c.
  TX_DEVICE void begin(const TileOrigin& origin) {
    const MatrixView& bias = params_.output.bias;
    if (bias) {
      const int thread = threadIdx.x % kWarpgroupSize;
      const int first = bias_along_rows() ? origin.row : origin.col;
      const int last = (bias_along_rows() ? params_.rows : params_.cols) - 1;
      const int64_t stride = bias.stride.row + bias.stride.col;
#pragma unroll
      for (int i = 0; i < kBiasPerThread; ++i) {
        // Kept as raw bits: converting them now would wait for the load.
        const int64_t offset = min(first + thread + i * kWarpgroupSize, last) * stride;
        bias_bits_[i] = bias.dtype == DType::Float
                            ? static_cast<const uint32_t*>(bias.data)[offset]
                            : static_cast<const uint16_t*>(bias.data)[offset];
      }
    }
    if (scaling_.needs_source()) prefetch_c(origin);
  }

  TX_DEVICE void store(const Tile& tile, const TileOrigin& origin) {
    if (params_.output.bias) share_bias();
    if (params_.output.out.dtype == DType::Float) {
      store_pieces<float>(tile, origin);
    } else {
      store_pieces<T>(tile, origin);
    }
  }

  // `partial` is this consumer's rows of a dense fp32 tile.
  TX_DEVICE void store_partial(const Tile& tile, const TileOrigin& origin, float* partial) const {
    const int cols = params_.cols - origin.col;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
      for (int i = 0; i < kCols / 2; i += 2) {
        const int row = first_row(block) + row_in_piece(i);
        if (origin.row + row < params_.rows && i / 4 * 8 < cols) {
          // Not store_vector: as integer words the accumulators would be copied in the main loop.
          *reinterpret_cast<float2*>(partial + row * kCols + col_in_piece(i)) =
              make_float2(tile[block][i], tile[block][i + 1]);
        }
      }
    }
  }

  // Shared memory must outlive the stores that read it.
  TX_DEVICE void end() const { wait_for_stores<0>(); }

 private:
  static constexpr int kBiasPerThread = ceil_div(kCols, kWarpgroupSize);

  // Walks over those of this warp's pieces that touch the result.
  struct Cursor {
    int block = 0;
    int piece = 0;

    TX_DEVICE void advance(int cols) {
      if (++piece * kPieceCols >= cols) *this = {block + 1, 0};
    }
  };

  struct Region {
    Coord corner;
    int rows, cols;
  };

  TX_DEVICE int first_row(int block) const {
    return block * kMmaRows + warp_ % kWarpgroupWarps * kPieceRows;
  }

  TX_DEVICE bool is_inside(const Cursor& cursor, const TileOrigin& origin) const {
    return cursor.block < kBlocks && origin.row + first_row(cursor.block) < params_.rows;
  }

  TX_DEVICE Region region(const Cursor& cursor, const TileOrigin& origin, int cols) const {
    const int row = origin.row + first_row(cursor.block);
    const int col = cursor.piece * kPieceCols;
    return {{origin.outer, origin.inner, row, origin.col + col},
            min(params_.rows - row, kPieceRows),
            min(cols - col, kPieceCols)};
  }

  template <class Out>
  TX_DEVICE void store_pieces(const Tile& tile, const TileOrigin& origin) {
    constexpr int kRingSize = StagedPiece<Out>::kRingSize;
    const Output& output = params_.output;
    const int cols = min(params_.cols - origin.col, kCols);
    if (cols <= 0) return;

    // c is fetched into the buffer that its piece of the result will leave from.
    const bool stages_c = scaling_.needs_source() && params_.c_by_vector;
    Cursor ahead;
    const auto fetch_c = [&](unsigned sequence) {
      if (is_inside(ahead, origin)) {
        const Region from = region(ahead, origin, cols);
        StagedPiece<Out>(warp_, sequence)
            .fetch(pointer<Out>(output.c, from), output.c.stride.row, from.rows, from.cols);
        ahead.advance(cols);
      }
      ptx::commit_copies();
    };
    if (stages_c) {
      wait_for_stores<0>();
#pragma unroll 1
      for (int i = 0; i < kRingSize - 1; ++i) fetch_c(sequence_ + i);
    }

#pragma unroll 1
    for (Cursor cursor; is_inside(cursor, origin); cursor.advance(cols), ++sequence_) {
      const Region to = region(cursor, origin, cols);
      const StagedPiece<Out> staged(warp_, sequence_);
      if (stages_c) {
        wait_for_stores<0>();
        fetch_c(sequence_ + kRingSize - 1);
        ptx::wait_for_copies<kRingSize - 1>();
        __syncwarp();
      } else {
        wait_for_stores<kRingSize - 1>();
      }

      Piece piece = scaling_(select(tile, cursor.block * kPiecesPerRow + cursor.piece),
                             [&] { return stages_c ? staged.read() : gather_c(to); });
      if (output.bias) piece = add(piece, bias_piece(cursor));
      staged.write(piece);

      if (params_.out_by_tma) {
        ptx::fence_for_tma();
        __syncwarp();
        const ptx::BoxCorner corner{static_cast<int>(to.corner.col),
                                    static_cast<int>(to.corner.row), origin.inner, origin.outer};
        if (ptx::elect_one()) ptx::tma_store(params_.out_map, corner, staged.address());
      } else {
        __syncwarp();
        staged.flush(pointer<Out>(output.out, to), output.out.stride, to.rows, to.cols);
      }
    }
  }

  template <class Element>
  TX_DEVICE static Element* pointer(const MatrixView& matrix, const Region& region) {
    return static_cast<Element*>(matrix.data) + region.corner.dot(matrix.stride);
  }

  template <int kPending>
  TX_DEVICE static void wait_for_stores() {
    ptx::tma_wait_for_reads<kPending>();
    __syncwarp();
  }

  // Registers cannot be indexed at run time, so a tree of branches picks the piece.
  template <int kFirst = 0, int kEnd = kBlocks* kPiecesPerRow>
  TX_DEVICE static Piece select(const Tile& tile, int index) {
    if constexpr (kEnd - kFirst > 1) {
      constexpr int kMiddle = (kFirst + kEnd) / 2;
      if (index < kMiddle) return select<kFirst, kMiddle>(tile, index);
      return select<kMiddle, kEnd>(tile, index);
    } else {
      return make_fragment<kPieceSize>([&](int i) {
        const int source = (kFirst % kPiecesPerRow * kPieceSize + i) % (kCols / 2);
        float value;
        asm volatile("mov.f32 %0, %1;" : "=f"(value) : "f"(tile[kFirst / kPiecesPerRow][source]));
        return value;
      });
    }
  }

  // c of any type, strides and alignment.
  TX_DEVICE Piece gather_c(const Region& from) const {
    const MatrixView& c = params_.output.c;
    const auto gather = [&]<class Element>(const Element* corner) {
      return convert_each<float>(make_fragment<kPieceSize>([&](int i) {
        const int row = row_in_piece(i);
        const int col = col_in_piece(i);
        const bool inside = row < from.rows && col < from.cols;
        return inside ? corner[row * c.stride.row + col * c.stride.col] : Element{};
      }));
    };
    return c.dtype == DType::Float ? gather(pointer<const float>(c, from))
                                   : gather(pointer<const T>(c, from));
  }

  TX_DEVICE void prefetch_c(const TileOrigin& origin) const {
    const MatrixView& c = params_.output.c;
    const int line = c.dtype == DType::Float ? 32 : 64;
    const int end = min(origin.col + kCols, params_.cols);
    for (int block = 0; block < kBlocks; ++block) {
      const int row = origin.row + first_row(block) + lane_id() % kPieceRows;
      if (row >= params_.rows) return;
#pragma unroll 1
      for (int col = origin.col + lane_id() / kPieceRows * line; col < end; col += 2 * line) {
        prefetch_to_l2(c.address({origin.outer, origin.inner, row, col}));
      }
    }
  }

  // The bias runs along the rows when the operands are swapped.
  TX_DEVICE bool bias_along_rows() const { return params_.output.bias.stride.row != 0; }

  TX_DEVICE float* shared_bias() const {
    const int offset = shared::kBias + warp_ / kWarpgroupWarps * shared::kBiasPerConsumer;
    return reinterpret_cast<float*>(shared_memory + offset);
  }

  TX_DEVICE void share_bias() const {
    const int barrier = 1 + warp_ / kWarpgroupWarps;
    ptx::warpgroup_sync(barrier);  // The other warps may still read the last tile's.
#pragma unroll
    for (int i = 0; i < kBiasPerThread; ++i) {
      T narrow;
      memcpy(&narrow, &bias_bits_[i], sizeof(narrow));
      shared_bias()[threadIdx.x % kWarpgroupSize + i * kWarpgroupSize] =
          params_.output.bias.dtype == DType::Float ? __uint_as_float(bias_bits_[i])
                                                    : convert<float>(narrow);
    }
    ptx::warpgroup_sync(barrier);
  }

  TX_DEVICE Piece bias_piece(const Cursor& cursor) const {
    if (bias_along_rows()) {
      const float* bias = shared_bias() + first_row(cursor.block);
      return make_fragment<kPieceSize>([&](int i) { return bias[row_in_piece(i)]; });
    }
    const float* bias = shared_bias() + cursor.piece * kPieceCols;
    return make_fragment<kPieceSize>(
        [&](int i) { return load_vector<2>(bias + col_in_piece(i & ~1))[i % 2]; });
  }

  const KernelParams& params_;
  LinearScaling<float> scaling_;
  int warp_;
  // Counts this warp's pieces, across tiles: its position in the staging ring.
  unsigned sequence_ = 0;
  uint32_t bias_bits_[kBiasPerThread] = {};
};

}  // namespace torch_ext::gemm::hopper
