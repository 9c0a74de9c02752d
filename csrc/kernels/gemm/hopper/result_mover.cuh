// All traffic between a consumer's accumulators and global memory: bias and c come in, and results
// and partials go out. Each warp moves its own rows, through its two staging buffers.
#pragma once

#include "kernels/gemm/hopper/strip_cursor.cuh"

namespace torch_ext::gemm::hopper {

// The T of FP8 operands, beside which each tensor may have either.
struct Either16Bits {};

// The tensors are of the operands' type T, or fp32. kGrouped is the scheduler's. With kPaired,
// each half of the tile has a bias of its own, and the two are an inner stride apart.
template <class T, int kRows, int kCols, bool kGrouped, bool kPaired>
class ResultMover {
  static constexpr int kBands = kRows / kMmaRows;
  static constexpr int kBiasPerThread = ceil_div(kCols, kWarpgroupSize);
  // Whether registers are left to hold the bias during the main loop.
  static constexpr bool kHoldsBias =
      !ConsumerShape{kRows, kCols}.fills_registers_in_loop(std::is_same_v<T, Either16Bits>);
  using Registers = Accumulators<kRows, kCols>;
  template <class Element>
  using Cursor = StripCursor<Element, kRows, kCols>;

 public:
  static constexpr bool kIsGrouped = kGrouped;

  TX_DEVICE ResultMover(const ResultParams& params, int consumer_warp, int cols)
      : params_(params), warp_(consumer_warp), cols_(cols) {}

  // Before the main loop, which then hides the latency of bias and c.
  TX_DEVICE void prefetch(const ConsumerTile& tile, bool reads_c) {
    if (params_.output.bias && kHoldsBias) {
      load_bias(tile);
    } else if (params_.output.bias) {
#pragma unroll
      for (int i = 0; i < kBiasPerThread; ++i) prefetch_to_l2(bias_address(tile, i));
    }
    if (__builtin_expect(!reads_c || tile.col >= tile.col_end, 1)) return;
    wait_for_stores<0>();
    // An asynchronous c is no faster for a prefetch, which only crowds the operands out of L2.
    if (!params_.c_by_vector) return prefetch_c(tile);
    with_type(params_.output.c, [&]<class Source>(Type<Source>) {
      auto cursor = first_strip<Source>(tile);
#pragma unroll 1
      for (unsigned strip = 0; strip < 2; ++strip) fetch_c(cursor, strip);
    });
  }

  template <class Step>
  TX_DEVICE void combine_bias(Registers& registers, const ConsumerTile& tile, Step step) {
    if (!kHoldsBias) load_bias(tile);
    const float* bias = spread_bias();
    const int lane = late_lane();
    const auto combine_each = [&](auto position) {
#pragma unroll
      for (int i = 0; i < kCols / 2; ++i) {
#pragma unroll
        for (int band = 0; band < kBands; ++band) {
          float& x = registers[band][i];
          x = step(Fragment<float, 1>{x}, Fragment<float, 1>{bias[position(band, i)]})[0];
        }
      }
    };
    if (bias_along_rows()) {
      combine_each([&](int band, int i) { return first_row(band) + accumulator_row(i, lane); });
    } else {
      combine_each([&](int, int i) { return accumulator_col(i, lane); });
    }
  }

  // If c comes by vectors, its first two strips are already on their way.
  template <class Step>
  TX_DEVICE void combine_c(Registers& registers, const ConsumerTile& tile, Step step) const {
    with_type(params_.output.c, [&]<class Source>(Type<Source>) {
      auto cursor = first_strip<Source>(tile);
      auto ahead = cursor;
      ahead.advance();
      ahead.advance();
#pragma unroll 1
      for (unsigned sequence = 0; cursor; ++sequence, cursor.advance()) {
        const Strip<Source> strip(warp_, sequence);
        if (!params_.c_by_vector) strip.fetch(cursor.window(params_.output.c, false));
        ptx::wait_for_copies<1>();
        __syncwarp();
        cursor.for_each_square(
            registers, [&](int i, Square& square) { square = step(square, strip.read(i)); });
        __syncwarp();
        if (params_.c_by_vector) fetch_c(ahead, sequence);
      }
    });
  }

  // With a pre-activation each strip goes out twice, first to that.
  template <class Step>
  TX_DEVICE void store(Registers& registers, const ConsumerTile& tile, bool maps, Step step) {
    const Output& output = params_.output;
    if constexpr (Float16<T> && !kGrouped) {
      if (__builtin_expect(params_.stores_transposed, 0)) return store_transposed(registers, tile);
    }
    with_type(output.out, [&]<class Out>(Type<Out>) {
      bool is_result = !output.pre_activation;
#pragma unroll 1
      for (auto cursor = first_strip<Out>(tile); cursor;) {
        const Strip<Out> strip(warp_, stores_);
        wait_for_stores<1>();
        // The hints keep a tiny product's instructions together, as it fetches each just once.
        if (__builtin_expect(is_result && maps, 0)) {
          write_mapped(registers, cursor, strip, step);
        } else {
          cursor.for_each_square(registers,
                                 [&](int i, const Square& square) { strip.write(i, square); });
        }
        send(strip, cursor, is_result);
        if (is_result) cursor.advance();
        if (output.pre_activation) is_result = !is_result;
      }
    });
  }

  // `partial` is an fp32 tile, in which this consumer's rows begin at `own_row`.
  TX_DEVICE void store_partial(const Registers& registers, const ConsumerTile& tile, float* partial,
                               int own_row, int tile_rows) const {
    if (params_.partials_by_columns) {
      return store_partial_by_columns(registers, tile, partial + own_row,
                                      partial_pitch(tile_rows, tile.row_end));
    }
    const int lane = late_lane();
    const int rows = tile.row_end - tile.row - first_row(0) - accumulator_row(0, lane);
    const int cols = min(tile.col_end - tile.col, cols_);
    const int pitch = partial_pitch(cols_, tile.col_end);
    float* own = advance(partial, (own_row + first_row(0) + accumulator_row(0, lane)) * pitch +
                                      accumulator_col(0, lane));
#pragma unroll
    for (int half = 0; half < 2 * kBands; ++half) {
      const int row = half / 2 * kMmaRows + half % 2 * 8;
#pragma unroll
      for (int col = 0; col < kCols; col += 8) {
        const int i = col / 2 + half % 2 * 2;
        if (row < rows && col < cols) {
          // Not store_vector: as integer words the accumulators would be copied in the main loop.
          *reinterpret_cast<float2*>(own + col) =
              make_float2(registers[half / 2][i], registers[half / 2][i + 1]);
        }
      }
      own = advance(own, (half % 2 == 0 ? 8 : kMmaRows - 8) * pitch);
    }
  }

  // Shared memory must outlive the stores that read it.
  TX_DEVICE void end() const { wait_for_stores<0>(); }

  TX_DEVICE int warp() const { return warp_; }

  // Of this warp, in the tile.
  TX_DEVICE int first_row(int band) const {
    return band * kMmaRows + warp_ % kWarpgroupWarps * kStripRows;
  }

  template <class Element>
  TX_DEVICE Cursor<Element> first_strip(const ConsumerTile& tile) const {
    return {tile, cols_, tile.row + first_row(0)};
  }

 private:
  template <class Visit>
  TX_DEVICE static void with_type(const MatrixView& matrix, Visit visit) {
    if constexpr (std::is_same_v<T, Either16Bits>) {
      if (matrix.dtype == DType::BFloat16) return visit(Type<__nv_bfloat16>{});
      matrix.dtype == DType::Half ? visit(Type<__half>{}) : visit(Type<float>{});
    } else if (Float16<T> && matrix.dtype != DType::Float) {
      visit(Type<T>{});
    } else {
      visit(Type<float>{});
    }
  }

  template <int kPending>
  TX_DEVICE static void wait_for_stores() {
    ptx::tma_wait_for_reads<kPending>();
    __syncwarp();
  }

  // A warp's rows are only a quarter of a line of such a result. So the consumer's warps exchange
  // their squares, and each stores 16 whole lines.
  TX_DEVICE void store_transposed(Registers& registers, const ConsumerTile& tile) {
    const int own = warp_ % kWarpgroupWarps;
    const int barrier = 1 + warp_ / kWarpgroupWarps;
    const int lane = late_lane();
#pragma unroll 1
    for (Cursor<T> cursor{tile, cols_, tile.row}; cursor; cursor.advance(), ++stores_) {
      wait_for_stores<1>();
      ptx::warpgroup_sync(barrier);
      cursor.for_each_square(registers, [&](int i, const Square& square) {
        Strip<T>(warp_ - own + i, stores_).write_transposed(own, square, lane);
      });
      ptx::fence_for_tma();
      ptx::warpgroup_sync(barrier);
      const int col = cursor.col() + own * kSquareCols;
      if (col >= tile.col + cols_) {
        // The next wait counts on a store of this buffer.
        wait_for_stores<0>();
      } else if (ptx::elect_one()) {
        ptx::tma_store(params_.maps[0], {cursor.row, col, tile.inner, tile.outer},
                       Strip<T>(warp_, stores_).address());
      }
    }
  }

  TX_DEVICE void store_partial_by_columns(const Registers& registers, const ConsumerTile& tile,
                                          float* partial, int pitch) const {
    const int rows = tile.row_end - tile.row - first_row(0);
    const int lane = late_lane();
    const int cols = min(tile.col_end - tile.col, cols_) - accumulator_col(0, lane);
    float* own = advance(
        partial, accumulator_col(0, lane) * pitch + first_row(0) + accumulator_row(0, lane));
#pragma unroll
    for (int i = 0; i < kCols / 4; ++i) {
#pragma unroll
      for (int half = 0; half < 2 * kBands; ++half) {
        const int row = half / 2 * kMmaRows + half % 2 * 8;
        if (row < rows && i / 2 * 8 + i % 2 < cols) {
          own[row] = registers[half / 2][i / 2 * 4 + half % 2 * 2 + i % 2];
        }
      }
      own = advance(own, (i % 2 == 0 ? 1 : 7) * pitch);
    }
  }

  // Goes through a copy of a few registers at a time, so that the step's code is there once.
  template <class Out, class Step>
  TX_DEVICE static void write_mapped(Registers& registers, const Cursor<Out>& cursor,
                                     const Strip<Out>& strip, Step step) {
    // The more at a time, the less the special-function units wait between them.
    constexpr bool kWholeStrips = kCols % 64 == 0 && ConsumerShape{kRows, kCols}.is_medium();
    constexpr int kSquares = kWholeStrips ? Strip<Out>::kSquares : std::min(kCols / kSquareCols, 2);
    constexpr int kSize = kSquares * kSquareSize;
    constexpr int kPerBand = kCols / 2 / kSize;
    int part = cursor.strip * (Strip<Out>::kSquares / kSquares);
#pragma unroll 1
    for (int square = 0; square < Strip<Out>::kSquares && part * 2 * kSize < cursor.cols;
         square += kSquares, ++part) {
      Fragment<float, kSize> values;
      with_constant<0, kBands * kPerBand>(cursor.band * kPerBand + part, [&](auto index) {
        values = make_fragment<kSize>(
            [&](int i) { return registers[index / kPerBand][index % kPerBand * kSize + i]; });
        ptx::pin_registers(values);
      });
      values = step(values);
#pragma unroll
      for (int i = 0; i < kSquares; ++i) {
        strip.write(square + i,
                    make_fragment<kSquareSize>([&](int j) { return values[i * kSquareSize + j]; }));
      }
    }
  }

  // From the staging buffer to the result, or to the pre-activation.
  template <class Out>
  TX_DEVICE void send(const Strip<Out>& strip, const Cursor<Out>& cursor, bool is_result) {
    // TMA would write on into the next group.
    const bool is_cut = kGrouped && cursor.row + kStripRows > cursor.tile.row_end;
    if (__builtin_expect(params_.out_by_vector && cursor.suits_tma() && !is_cut, 1)) {
      ptx::fence_for_tma();
      __syncwarp();
      if (ptx::elect_one()) {
        ptx::tma_store(
            params_.maps[is_result ? 0 : 1],
            {cursor.col(), cursor.row, cursor.tile.inner, kGrouped ? 0 : cursor.tile.outer},
            strip.address());
      }
      ++stores_;
    } else {
      __syncwarp();
      MatrixView view = params_.output.out;
      if (!is_result) view.data = params_.output.pre_activation.data;
      strip.flush(cursor.window(view, params_.out_by_vector));
    }
  }

  // Starts to load the cursor's strip, if there is one, and moves on.
  template <class Source>
  TX_DEVICE void fetch_c(Cursor<Source>& cursor, unsigned sequence) const {
    if (cursor) {
      Strip<Source>(warp_, sequence).fetch_async(cursor.window(params_.output.c, true));
      cursor.advance();
    }
    ptx::commit_copies();
  }

  TX_DEVICE void prefetch_c(const ConsumerTile& tile) const {
    const MatrixView& c = params_.output.c;
    const int line = c.dtype == DType::Float ? 32 : 64;
    const int end = min(tile.col + cols_, tile.col_end);
    for (int band = 0; band < kBands; ++band) {
      const int row = tile.row + first_row(band) + lane_id() % kStripRows;
      if (row >= tile.row_end) return;
#pragma unroll 1
      for (int col = tile.col + lane_id() / kStripRows * line; col < end; col += 2 * line) {
        prefetch_to_l2(c.address({tile.outer, tile.inner, row, col}));
      }
    }
  }

  // The bias runs along the rows when the operands are swapped.
  TX_DEVICE bool bias_along_rows() const { return params_.output.bias.stride.row != 0; }

  // Of this thread's value i.
  TX_DEVICE const char* bias_address(const ConsumerTile& tile, int i) const {
    const MatrixView& bias = params_.output.bias;
    const int in_tile = threadIdx.x % kWarpgroupSize + i * kWarpgroupSize;
    int64_t offset = kGrouped ? max(tile.outer, 0) * bias.stride.outer : 0;
    if constexpr (kPaired) {
      const int half = in_tile >= kCols / 2 ? 1 : 0;
      offset +=
          half * bias.stride.inner +
          min(tile.col / 2 + in_tile - half * (kCols / 2), tile.col_end / 2 - 1) * bias.stride.col;
    } else {
      const int last = (bias_along_rows() ? tile.row_end : tile.col_end) - 1;
      offset += min((bias_along_rows() ? tile.row : tile.col) + in_tile, last) *
                (bias.stride.row + bias.stride.col);
    }
    return static_cast<const char*>(bias.data) + offset * (bias.dtype == DType::Float ? 4 : 2);
  }

  // Keeps raw bits: converting them now would wait for the load.
  TX_DEVICE void load_bias(const ConsumerTile& tile) {
#pragma unroll
    for (int i = 0; i < kBiasPerThread; ++i) {
      if (kGrouped && tile.outer < 0) {
        bias_bits_[i] = 0;
        continue;
      }
      const char* address = bias_address(tile, i);
      bias_bits_[i] = params_.output.bias.dtype == DType::Float
                          ? *reinterpret_cast<const uint32_t*>(address)
                          : *reinterpret_cast<const uint16_t*>(address);
    }
  }

  // Puts the tile's bias, which the consumer's threads have loaded together, where all can read it.
  TX_DEVICE const float* spread_bias() const {
    const int consumer = warp_ / kWarpgroupWarps;
    float* bias = &shared_value<float>(shared::kBias + consumer * shared::kBiasPerConsumer);
    ptx::warpgroup_sync(1 + consumer);  // The other warps may still read the last tile's.
#pragma unroll
    for (int i = 0; i < kBiasPerThread; ++i) {
      with_type(params_.output.bias, [&]<class Stored>(Type<Stored>) {
        Stored value;
        memcpy(&value, &bias_bits_[i], sizeof(value));
        bias[threadIdx.x % kWarpgroupSize + i * kWarpgroupSize] = convert<float>(value);
      });
    }
    ptx::warpgroup_sync(1 + consumer);
    return bias;
  }

  const ResultParams& params_;
  int warp_;
  // Of a tile, at most kCols.
  int cols_;
  // Counts this warp's TMA stores, across tiles. The last one may still be reading its buffer.
  unsigned stores_ = 0;
  uint32_t bias_bits_[kBiasPerThread] = {};
};

}  // namespace torch_ext::gemm::hopper
