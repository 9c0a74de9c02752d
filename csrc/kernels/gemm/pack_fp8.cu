// Copies an FP8 operand into K-major rows. Each block takes a square through shared memory.
#include "kernels/core/launch.cuh"
#include "kernels/core/stream.cuh"
#include "kernels/gemm/pack.h"

namespace torch_ext::gemm {
namespace {

constexpr int kSide = kScaleBlock;
constexpr int kThreads = 256;
constexpr int kLanesPerRow = kSide / kVectorBytes;
constexpr int kRowStep = kThreads / kLanesPerRow;

struct PackFp8Params {
  MatrixView from, to;
  Coord size, packed_size;
  // Its count is 0 if there are none.
  Groups groups;
};

// The k of a block's first value, and the range of those that it keeps.
struct KRange {
  int64_t first, begin, end;
};

TX_DEVICE KRange range_of(const PackFp8Params& params, int64_t k_block) {
  const Groups& groups = params.groups;
  if (groups.count == 0) return {k_block * kSide, 0, params.size.col};
  const int64_t group = reduce::count_leading(
      groups.count - 1, [&](int64_t g) { return groups.offsets[g + 1] / kSide + g < k_block; });
  // The offsets are not checked yet.
  return {(k_block - group) * kSide, max(groups.offsets[group], int64_t{0}),
          min(groups.offsets[group + 1], params.size.col)};
}

__global__ void __launch_bounds__(kThreads)
    pack_fp8_kernel(const __grid_constant__ PackFp8Params params) {
  // As it lies in memory. The swizzle spreads a column over the banks.
  __shared__ __align__(kVectorBytes) uint8_t square[kSide][kSide];
  const auto at = [&](int line, int byte) { return &square[line][byte ^ line / 16 * 16]; };
  const Coord& size = params.size;
  const int64_t k_blocks = ceil_div(params.packed_size.col, kSide);
  const int64_t row_blocks = ceil_div(size.row, kSide);
  const int64_t k_block = blockIdx.x % k_blocks;
  const int64_t first_row = blockIdx.x / k_blocks % row_blocks * kSide;
  const int64_t batch = blockIdx.x / k_blocks / row_blocks;
  const Coord matrix{batch / size.inner, batch % size.inner};
  const Coord& stride = params.from.stride;
  const bool turns = stride.row != 0 && stride.row < stride.col;
  const int byte = threadIdx.x % kLanesPerRow * kVectorBytes;
  wait_for_previous_kernel();
  const KRange range = range_of(params, k_block);
  if (range.first < 0) return;

  const auto* from = reinterpret_cast<const uint8_t*>(params.from.address(matrix));
#pragma unroll
  for (int line = threadIdx.x / kLanesPerRow; line < kSide; line += kRowStep) {
    const int64_t row = first_row + (turns ? byte : line);
    const int64_t k = range.first + (turns ? line : byte);
    const int64_t count =
        row < size.row && k < range.end ? turns ? size.row - row : range.end - k : 0;
    store_vector(at(line, byte),
                 load<kVectorBytes>(from + row * stride.row + k * stride.col,
                                    turns ? stride.row : stride.col, min(count, int64_t{kSide})));
  }
  __syncthreads();
  const int64_t k = k_block * kSide + byte;
  const int skipped = min(range.begin - range.first, int64_t{kSide});
#pragma unroll 1
  for (int row = threadIdx.x / kLanesPerRow; row < kSide; row += kRowStep) {
    if (first_row + row >= size.row || k >= params.packed_size.col) return;
    store_vector(reinterpret_cast<uint8_t*>(
                     params.to.address({matrix.outer, matrix.inner, first_row + row, 0})) +
                     k,
                 make_fragment<kVectorBytes>([&](int i) -> uint8_t {
                   return byte + i < skipped ? 0 : turns ? *at(byte + i, row) : *at(row, byte + i);
                 }));
  }
}

}  // namespace

void pack_fp8(Operand& operand, const Groups* groups, Context& context) {
  const Operand given = operand;
  if (groups != nullptr) {
    operand.size.col = (ceil_div(operand.size.col, kSide) + groups->count) * kSide;
    if (operand.size.col > kMaxDimension) {
      throw std::length_error("grouped_gemm: expected T + 128 * G of at most " +
                              std::to_string(kMaxDimension) + " for FP8, got " +
                              std::to_string(operand.size.col));
    }
  }
  const Coord& size = operand.size;
  operand.view = allocate_matrix(size, given.view.dtype, packed_row_bytes(operand), context);
  const int64_t blocks =
      size.outer * size.inner * ceil_div(size.row, kSide) * ceil_div(size.col, kSide);
  launch(pack_fp8_kernel, {blocks, kThreads},
         {given.view, operand.view, given.size, size, groups != nullptr ? *groups : Groups{}},
         context);
}

}  // namespace torch_ext::gemm
