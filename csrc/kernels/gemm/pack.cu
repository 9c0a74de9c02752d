// Copies an operand that TMA or cuBLAS cannot address into rows that they can.
#include "kernels/core/launch.cuh"
#include "kernels/core/stream.cuh"
#include "kernels/gemm/pack.h"

namespace torch_ext::gemm {
namespace {

constexpr int kThreads = 256;
constexpr int kVectorsPerThread = 4;
// Rows that start on a cache line are read in the fewest sectors.
constexpr int kLineBytes = 128;

struct PackParams {
  MatrixView from;
  void* to;
  Coord size;
  int64_t vectors_per_row;
  int64_t vectors;
};

// T is an unsigned word of the element's size. The copy is dense, so thread i writes vector i.
template <class T>
__global__ void __launch_bounds__(kThreads) pack_kernel(const PackParams params) {
  constexpr int kSize = kVectorSize<T>;
  const Coord& size = params.size;
  const int64_t first = int64_t{blockIdx.x} * kThreads * kVectorsPerThread + threadIdx.x;
  wait_for_previous_kernel();

  const auto loaded = make_fragment<kVectorsPerThread>([&](int i) {
    const int64_t vector = min(first + i * kThreads, params.vectors - 1);
    const int64_t row = vector / params.vectors_per_row;
    Coord at{0, 0, row, (vector - row * params.vectors_per_row) * kSize};
    if (row >= size.row) {
      const int64_t batch = row / size.row;
      at = {batch / size.inner, batch % size.inner, row % size.row, at.col};
    }
    return load<kSize>(static_cast<const T*>(params.from.data) + at.dot(params.from.stride),
                       params.from.stride.col, min(size.col - at.col, int64_t{kSize}));
  });
#pragma unroll
  for (int i = 0; i < kVectorsPerThread; ++i) {
    const int64_t vector = first + i * kThreads;
    if (vector < params.vectors)
      store_vector(static_cast<T*>(params.to) + vector * kSize, loaded[i]);
  }
}

}  // namespace

Operand pack_unless_aligned(const Operand& operand, Context& context) {
  if (operand.is_aligned()) return operand;
  const MatrixView from = operand.storage();
  const Coord size = operand.storage_size();
  const int bytes = size_of(from.dtype);
  const int alignment = size.col * bytes > 4 * kLineBytes ? kLineBytes : kVectorBytes;
  const MatrixView packed = allocate_matrix(size, from.dtype, alignment, context);
  const int64_t vectors_per_row = round_up(size.col * bytes, alignment) / kVectorBytes;
  const int64_t vectors = size.volume() / size.col * vectors_per_row;
  const auto kernel = bytes == 2   ? pack_kernel<uint16_t>
                      : bytes == 4 ? pack_kernel<uint32_t>
                                   : pack_kernel<uint64_t>;
  launch(kernel, {ceil_div(vectors, kThreads * kVectorsPerThread), kThreads},
         PackParams{from, packed.data, size, vectors_per_row, vectors}, context);

  Operand result = operand;
  result.view = operand.k_major() ? packed : packed.transposed();
  return result;
}

}  // namespace torch_ext::gemm
