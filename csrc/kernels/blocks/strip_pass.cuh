// A pointwise step on a product and on matrices of its size, one strip at a time. A warp runs it in
// the GEMM kernel's epilogue, or in a kernel of its own on a product that lies in memory.
#pragma once

#include "kernels/core/stream.cuh"
#include "kernels/gemm/hopper/params.h"

namespace torch_ext::blocks {

using gemm::hopper::kStripRowBytes;
using gemm::hopper::kStripRows;

// All are `rows` by `cols`, in rows that are padded to lines.
struct PassTensors {
  const void* inputs[2];
  // All but the first may be null.
  void* outputs[3];
  // Null, or for each strip of rows, the first output's column sums: wide, and padded as the rest.
  void* sums;
  int rows, cols;
  // Of the inputs, and of each output.
  unsigned row_bytes, output_row_bytes[3];
  // For a scored step: a factor for each row, and for each strip of columns, a value for each row.
  const float* scores;
  float* dots;
};

// Such a step gets x times its row's score. Its last output is multiplied by the score too, after
// its dot product with x is taken.
template <class Step>
concept Scored = Step::kScored;

// Step has kInputs, kOutputs, and apply(x, inputs), which gives the outputs for single values. With
// kSums, the first is a multiple of x, and its columns are added up.
//
// It keeps clear of branches, so that the compiler can interleave a whole strip.
template <class T, class Step>
class StripPass {
  static constexpr int kSize = kVectorSize<T>;
  static constexpr int kLanesPerRow = kStripRowBytes / kVectorBytes;
  static constexpr int kRowStep = kWarpSize / kLanesPerRow;
  static constexpr int kVectors = kStripRows / kRowStep;
  using Values = Fragment<Wide<T>, kSize>;

 public:
  using Vectors = Fragment<Vector<T>, kVectors>;
  using Inputs = Fragment<Vectors, std::max(Step::kInputs, 1)>;

  // Of a lane's first vector. The strip is at least partly inside, so the column lies in the
  // padding at worst.
  struct Place {
    int row, col;
  };

  TX_DEVICE StripPass(const PassTensors& tensors, const int& row_end)
      : tensors_(tensors), row_end_(row_end), lane_(opaque(lane_id())) {}

  // What follows from it would otherwise be computed once, and hold registers in the main loop.
  TX_DEVICE int lane() const { return lane_; }

  TX_DEVICE Place place(int strip_row, int strip_col) const {
    return {strip_row + static_cast<int>(lane_ / kLanesPerRow),
            strip_col + static_cast<int>(lane_ % kLanesPerRow) * kSize};
  }

  // Past the end it repeats the last row. Each value is used once, so the hints keep it from
  // pushing the operands out of L2.
  TX_DEVICE Vectors load(const void* matrix, const Place& at) const {
    return make_fragment<kVectors>([&](int i) {
      const int row = min(at.row + i * kRowStep, row_end_ - 1);
      return Vector<T>{
          __ldcs(reinterpret_cast<const uint4*>(address(matrix, tensors_.row_bytes, row, at.col)))};
    });
  }

  TX_DEVICE Inputs load(const Place& at) const {
    Inputs inputs{};
#pragma unroll
    for (int i = 0; i < Step::kInputs; ++i) inputs[i] = load(tensors_.inputs[i], at);
    return inputs;
  }

  TX_DEVICE void run(const Place& at, const Inputs& inputs, const Vectors& product) const {
    Values sums;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const int row = at.row + i * kRowStep;
      const bool is_inside = row < row_end_ && at.col < tensors_.cols;
      const auto outputs =
          apply_in_row(widen(!Step::kSums || is_inside ? product[i] : Vector<T>{}), inputs, i, at);
#pragma unroll
      for (int j = 0; j < Step::kOutputs; ++j) {
        store_if(is_inside && (j == 0 || tensors_.outputs[j] != nullptr),
                 address(tensors_.outputs[j], tensors_.output_row_bytes[j], row, at.col),
                 narrow<T>(outputs[j]).words[0]);
      }
      sums = i == 0 ? outputs[0] : add(sums, outputs[0]);
    }
    if (Step::kSums && tensors_.sums != nullptr) store_sums(at, sums);
  }

  // read(row, col) gives a vector of the product's strip.
  template <class Read>
  TX_DEVICE void run(const Place& at, const Inputs& inputs, Read read) const {
    run(at, inputs, make_fragment<kVectors>([&](int i) {
          return read(i * kRowStep + lane_ / kLanesPerRow, lane_ % kLanesPerRow * kSize);
        }));
  }

 private:
  TX_DEVICE static const T* address(const void* matrix, unsigned row_bytes, unsigned row,
                                    unsigned col) {
    return row_address(static_cast<const T*>(matrix) + col, row, row_bytes);
  }

  TX_DEVICE static void store_if(bool condition, const T* address, uint4 value) {
    asm volatile(
        "{.reg .pred p; setp.ne.s32 p, %5, 0; @p st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};}" ::
            "l"(address),
        "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w), "r"(int{condition}));
  }

  TX_DEVICE static auto apply(const Values& x, const Inputs& inputs, int i) {
    constexpr int kInputs = std::max(Step::kInputs, 1);
    const auto wide = make_fragment<kInputs>([&](int j) { return widen(inputs[j][i]); });
    Fragment<Values, Step::kOutputs> outputs;
#pragma unroll
    for (int e = 0; e < kSize; ++e) {
      const auto results =
          Step::apply(x[e], make_fragment<kInputs>([&](int j) { return wide[j][e]; }));
#pragma unroll
      for (int j = 0; j < Step::kOutputs; ++j) outputs[j][e] = results[j];
    }
    return outputs;
  }

  TX_DEVICE auto apply_in_row(const Values& x, const Inputs& inputs, int i, const Place& at) const {
    if constexpr (Scored<Step>) {
      const int row = at.row + i * kRowStep;
      const float score = tensors_.scores[min(row, row_end_ - 1)];
      auto outputs = apply(make_fragment<kSize>([&](int e) { return x[e] * score; }), inputs, i);
      Values& last = outputs[Step::kOutputs - 1];
      float dot = 0;
#pragma unroll
      for (int e = 0; e < kSize; ++e) {
        dot = fmaf(x[e], last[e], dot);
        last[e] *= score;
      }
#pragma unroll
      for (int distance = 1; distance < kLanesPerRow; distance *= 2) {
        dot += __shfl_xor_sync(kAllLanes, dot, distance);
      }
      const unsigned strip = static_cast<unsigned>(at.col) / (kSize * kLanesPerRow);
      if (row < row_end_ && lane_ % kLanesPerRow == 0) {
        tensors_.dots[uint64_t{strip} * static_cast<unsigned>(tensors_.rows) + row] = dot;
      }
      return outputs;
    } else {
      return apply(x, inputs, i);
    }
  }

  TX_DEVICE void store_sums(const Place& at, Values sums) const {
#pragma unroll
    for (int distance = kLanesPerRow; distance < kWarpSize; distance *= 2) {
      sums = add(sums, make_fragment<kSize>(
                           [&](int e) { return __shfl_xor_sync(kAllLanes, sums[e], distance); }));
    }
    if (lane_ >= kLanesPerRow || at.col >= tensors_.cols) return;
    const uint64_t row = static_cast<unsigned>(at.row) / kStripRows;
    const unsigned pitch = tensors_.row_bytes / sizeof(T);
    store_vector(static_cast<Wide<T>*>(tensors_.sums) + row * pitch + at.col, sums);
  }

  const PassTensors& tensors_;
  const int& row_end_;
  unsigned lane_;
};

}  // namespace torch_ext::blocks
