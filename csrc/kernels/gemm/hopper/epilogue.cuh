// From a consumer's accumulators to the result. Scaling, bias and c are applied in the registers,
// each in a pass of its own that costs nothing when unused. Then each warp stores its own rows,
// activating them on the way.
#pragma once

#include "kernels/core/activation.cuh"
#include "kernels/core/linear_scaling.cuh"
#include "kernels/gemm/hopper/mainloop.cuh"
#include "kernels/gemm/hopper/staging.cuh"

namespace torch_ext::gemm::hopper {

// Registers cannot be indexed at run time, so a tree of branches turns the index into a constant.
template <int kFirst, int kEnd, class Visit>
TX_DEVICE void with_constant(int index, Visit visit) {
  if constexpr (kEnd - kFirst == 1) {
    visit(std::integral_constant<int, kFirst>{});
  } else if (index < (kFirst + kEnd) / 2) {
    with_constant<kFirst, (kFirst + kEnd) / 2>(index, visit);
  } else {
    with_constant<(kFirst + kEnd) / 2, kEnd>(index, visit);
  }
}

template <class T, int kRows, int kCols>
class Epilogue {
  static constexpr int kBlocks = kRows / kMmaRows;
  using Tile = Accumulators<kRows, kCols>;

 public:
  TX_DEVICE Epilogue(const KernelParams& params, int consumer_warp)
      : params_(params), warp_(consumer_warp) {}

  // Once, before the first tile.
  TX_DEVICE void read_scalars() { scaling_ = LinearScaling<float>(params_.output); }

  // Before the main loop, which then hides the latency of bias and c.
  TX_DEVICE void begin(const TileOrigin& origin) {
    if (params_.output.bias) load_bias(origin);
    if (__builtin_expect(!scaling_.needs_source() || origin.col >= params_.cols, 1)) return;
    wait_for_stores<0>();
    // An asynchronous c is no faster for a prefetch, which only crowds the operands out of L2.
    if (!params_.c_by_vector) return prefetch_c(origin);
    with_type(params_.output.c, [&]<class Source>(Type<Source>) {
      auto cursor = first_strip<Source>(origin);
#pragma unroll 1
      for (unsigned step = 0; step < 2; ++step) fetch_c(cursor, step);
    });
  }

  TX_DEVICE void store(Tile& tile, const TileOrigin& origin) {
    const Output& output = params_.output;
    if (scaling_.changes_accumulated()) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) tile[block] = scaling_.scale(tile[block]);
    }
    if (output.bias) add_bias(tile);
    if (origin.col >= params_.cols) return;
    if (__builtin_expect(scaling_.needs_source(), 0)) {
      with_type(output.c, [&]<class Source>(Type<Source>) { add_c<Source>(tile, origin); });
    }
    with_type(output.out, [&]<class Out>(Type<Out>) { store_as<Out>(tile, origin); });
  }

  // `partial` is this consumer's rows of a dense fp32 tile.
  TX_DEVICE void store_partial(const Tile& tile, const TileOrigin& origin, float* partial) const {
    const int cols = params_.cols - origin.col;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
      for (int i = 0; i < kCols / 2; i += 2) {
        const int row = first_row(block) + accumulator_row(i);
        if (origin.row + row < params_.rows && i / 4 * 8 < cols) {
          // Not store_vector: as integer words the accumulators would be copied in the main loop.
          *reinterpret_cast<float2*>(partial + row * kCols + accumulator_col(i)) =
              make_float2(tile[block][i], tile[block][i + 1]);
        }
      }
    }
  }

  // Shared memory must outlive the stores that read it.
  TX_DEVICE void end() const { wait_for_stores<0>(); }

 private:
  static constexpr int kBiasPerThread = ceil_div(kCols, kWarpgroupSize);

  // Walks over those of this warp's strips that touch the result. The loops over it are not
  // unrolled, which keeps the code small: only the use of the registers is spelled out.
  template <class Element>
  struct Cursor {
    static constexpr int kWidth = Strip<Element>::kCols;
    static constexpr int kPerBlock = ceil_div(kCols, kWidth);
    const KernelParams& params;
    const TileOrigin& origin;
    int row;
    int block = 0;
    int strip = 0;

    TX_DEVICE explicit operator bool() const { return block < kBlocks && row < params.rows; }
    TX_DEVICE int col() const { return origin.col + strip * kWidth; }

    TX_DEVICE void advance() {
      if (++strip < kPerBlock && col() < params.cols) return;
      strip = 0;
      row += kMmaRows;
      ++block;
    }

    // TMA clips a strip at the result's edge, but not at the tile's.
    TX_DEVICE bool suits_tma() const {
      return (strip + 1) * kWidth <= kCols || origin.col + kCols >= params.cols;
    }

    TX_DEVICE Window<Element> window(const MatrixView& matrix, bool by_vector) const {
      const Coord corner{origin.outer, origin.inner, row, col()};
      return {static_cast<Element*>(matrix.data) + corner.dot(matrix.stride),
              matrix.stride.row,
              matrix.stride.col,
              min(params.rows - row, kStripRows),
              min(min(params.cols, origin.col + kCols) - col(), kWidth),
              by_vector};
    }

    // Calls visit(square of the strip, its accumulators), and keeps the changes to those.
    template <class Visit>
    TX_DEVICE void for_each_square(Tile& tile, Visit visit) const {
      with_constant<0, kBlocks * kPerBlock>(block * kPerBlock + strip, [&](auto index) {
        constexpr int kFirst = index % kPerBlock * kWidth / 2;
        auto& registers = tile[index / kPerBlock];
#pragma unroll
        for (int first = kFirst; first < std::min(kFirst + kWidth / 2, kCols / 2);
             first += kSquareSize) {
          Square square = make_fragment<kSquareSize>([&](int i) { return registers[first + i]; });
          visit((first - kFirst) / kSquareSize, square);
#pragma unroll
          for (int i = 0; i < kSquareSize; ++i) registers[first + i] = square[i];
        }
        // Keeps the branches apart: merged, they would copy the registers first.
        asm volatile("// strip %0" ::"n"(int{index}));
      });
    }
  };

  template <class Visit>
  TX_DEVICE static void with_type(const MatrixView& matrix, Visit visit) {
    if (Float16<T> && matrix.dtype != DType::Float) {
      visit(Type<T>{});
    } else {
      visit(Type<float>{});
    }
  }

  TX_DEVICE int first_row(int block) const {
    return block * kMmaRows + warp_ % kWarpgroupWarps * kStripRows;
  }

  template <class Element>
  TX_DEVICE Cursor<Element> first_strip(const TileOrigin& origin) const {
    return {params_, origin, origin.row + first_row(0)};
  }

  // Goes through a copy of a few registers at a time, so that the activations' code is there once.
  template <class Out>
  TX_DEVICE void write_activated(Tile& tile, const Cursor<Out>& cursor,
                                 const Strip<Out>& strip) const {
    // The more at a time, the less the special-function units wait between them.
    constexpr bool kWholeStrips = kCols % 64 == 0 && ConsumerShape{kRows, kCols}.is_medium();
    constexpr int kSquares = kWholeStrips ? Strip<Out>::kSquares : std::min(kCols / kSquareCols, 2);
    constexpr int kSize = kSquares * kSquareSize;
    constexpr int kPerBlock = kCols / 2 / kSize;
    int part = cursor.strip * (Strip<Out>::kSquares / kSquares);
#pragma unroll 1
    for (int square = 0; square < Strip<Out>::kSquares && part < kPerBlock;
         square += kSquares, ++part) {
      Fragment<float, kSize> values;
      with_constant<0, kBlocks * kPerBlock>(cursor.block * kPerBlock + part, [&](auto index) {
        values = make_fragment<kSize>(
            [&](int i) { return tile[index / kPerBlock][index % kPerBlock * kSize + i]; });
        ptx::pin_registers(values);
      });
      values = activate(params_.output.activation, values);
#pragma unroll
      for (int i = 0; i < kSquares; ++i) {
        strip.write(square + i,
                    make_fragment<kSquareSize>([&](int j) { return values[i * kSquareSize + j]; }));
      }
    }
  }

  // With a pre-activation each strip goes out twice, first to that.
  template <class Out>
  TX_DEVICE void store_as(Tile& tile, const TileOrigin& origin) {
    const Output& output = params_.output;
    bool is_result = !output.pre_activation;
#pragma unroll 1
    for (auto cursor = first_strip<Out>(origin); cursor;) {
      const Strip<Out> strip(warp_, sequence_);
      wait_for_stores<1>();
      // The hints keep a tiny product's instructions together, as it fetches each just once.
      if (__builtin_expect(is_result && output.activation != Activation::None, 0)) {
        write_activated(tile, cursor, strip);
      } else {
        cursor.for_each_square(tile, [&](int i, const Square& square) { strip.write(i, square); });
      }
      if (__builtin_expect(params_.out_by_vector && cursor.suits_tma(), 1)) {
        ptx::fence_for_tma();
        __syncwarp();
        if (ptx::elect_one()) {
          ptx::tma_store(params_.out_maps[is_result ? 0 : 1],
                         {cursor.col(), cursor.row, origin.inner, origin.outer}, strip.address());
        }
        ++sequence_;
      } else {
        __syncwarp();
        MatrixView view = output.out;
        if (!is_result) view.data = output.pre_activation.data;
        strip.flush(cursor.window(view, params_.out_by_vector));
      }
      if (is_result) cursor.advance();
      if (output.pre_activation) is_result = !is_result;
    }
  }

  // Starts to load the cursor's strip, if there is one, and moves on.
  template <class Source>
  TX_DEVICE void fetch_c(Cursor<Source>& cursor, unsigned step) const {
    if (cursor) {
      Strip<Source>(warp_, step).fetch_async(cursor.window(params_.output.c, true));
      cursor.advance();
    }
    ptx::commit_copies();
  }

  // If c comes by vectors, its first two strips are already on their way.
  template <class Source>
  TX_DEVICE void add_c(Tile& tile, const TileOrigin& origin) const {
    auto cursor = first_strip<Source>(origin);
    auto ahead = cursor;
    ahead.advance();
    ahead.advance();
#pragma unroll 1
    for (unsigned step = 0; cursor; ++step, cursor.advance()) {
      const Strip<Source> strip(warp_, step);
      if (!params_.c_by_vector) strip.fetch(cursor.window(params_.output.c, false));
      ptx::wait_for_copies<1>();
      __syncwarp();
      cursor.for_each_square(tile, [&](int i, Square& square) {
        square = scaling_.add_source(square, strip.read(i));
      });
      __syncwarp();
      if (params_.c_by_vector) fetch_c(ahead, step);
    }
  }

  template <int kPending>
  TX_DEVICE static void wait_for_stores() {
    ptx::tma_wait_for_reads<kPending>();
    __syncwarp();
  }

  TX_DEVICE void prefetch_c(const TileOrigin& origin) const {
    const MatrixView& c = params_.output.c;
    const int line = c.dtype == DType::Float ? 32 : 64;
    const int end = min(origin.col + kCols, params_.cols);
    for (int block = 0; block < kBlocks; ++block) {
      const int row = origin.row + first_row(block) + lane_id() % kStripRows;
      if (row >= params_.rows) return;
#pragma unroll 1
      for (int col = origin.col + lane_id() / kStripRows * line; col < end; col += 2 * line) {
        prefetch_to_l2(c.address({origin.outer, origin.inner, row, col}));
      }
    }
  }

  // The bias runs along the rows when the operands are swapped.
  TX_DEVICE bool bias_along_rows() const { return params_.output.bias.stride.row != 0; }

  // Keeps raw bits: converting them now would wait for the load.
  TX_DEVICE void load_bias(const TileOrigin& origin) {
    const MatrixView& bias = params_.output.bias;
    const int first = (bias_along_rows() ? origin.row : origin.col) + threadIdx.x % kWarpgroupSize;
    const int last = (bias_along_rows() ? params_.rows : params_.cols) - 1;
#pragma unroll
    for (int i = 0; i < kBiasPerThread; ++i) {
      const int64_t offset =
          min(first + i * kWarpgroupSize, last) * (bias.stride.row + bias.stride.col);
      bias_bits_[i] = bias.dtype == DType::Float ? static_cast<const uint32_t*>(bias.data)[offset]
                                                 : static_cast<const uint16_t*>(bias.data)[offset];
    }
  }

  TX_DEVICE void add_bias(Tile& tile) const {
    const int consumer = warp_ / kWarpgroupWarps;
    auto* bias = reinterpret_cast<float*>(shared_memory + shared::kBias +
                                          consumer * shared::kBiasPerConsumer);
    ptx::warpgroup_sync(1 + consumer);  // The other warps may still read the last tile's.
#pragma unroll
    for (int i = 0; i < kBiasPerThread; ++i) {
      T narrow;
      memcpy(&narrow, &bias_bits_[i], sizeof(narrow));
      bias[threadIdx.x % kWarpgroupSize + i * kWarpgroupSize] =
          params_.output.bias.dtype == DType::Float ? __uint_as_float(bias_bits_[i])
                                                    : convert<float>(narrow);
    }
    ptx::warpgroup_sync(1 + consumer);

    const auto add_each = [&](auto term) {
#pragma unroll
      for (int i = 0; i < kCols / 2; ++i) {
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) tile[block][i] += term(block, i);
      }
    };
    if (bias_along_rows()) {
      add_each([&](int block, int i) { return bias[first_row(block) + accumulator_row(i)]; });
    } else {
      add_each([&](int, int i) { return bias[accumulator_col(i)]; });
    }
  }

  const KernelParams& params_;
  LinearScaling<float> scaling_;
  int warp_;
  // Counts this warp's TMA stores, across tiles. The last one may still be reading its buffer.
  unsigned sequence_ = 0;
  uint32_t bias_bits_[kBiasPerThread] = {};
};

}  // namespace torch_ext::gemm::hopper
