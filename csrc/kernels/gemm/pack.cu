// Copies an operand that TMA or cuBLAS cannot address into rows that they can.
#include "kernels/core/launch.cuh"
#include "kernels/core/stream.cuh"
#include "kernels/gemm/pack.h"

namespace torch_ext::gemm {
namespace {

constexpr int kThreads = 256;
constexpr int kVectorsPerThread = 4;

struct PackJob {
  MatrixView from;
  void* to;
  Coord size;
  int64_t vectors_per_row;
  int64_t vectors = 0;

  TX_HOST_DEVICE int64_t blocks() const { return ceil_div(vectors, kThreads * kVectorsPerThread); }
};

struct PackParams {
  PackJob a, b;
};

// T is an unsigned word of the element's size. The copy is dense, so thread i writes vector i.
template <class T>
__global__ void __launch_bounds__(kThreads) pack_kernel(const __grid_constant__ PackParams params) {
  constexpr int kSize = kVectorSize<T>;
  const bool is_a = blockIdx.x < params.a.blocks();
  const PackJob& job = is_a ? params.a : params.b;
  const Coord& size = job.size;
  const int64_t first =
      (blockIdx.x - (is_a ? 0 : params.a.blocks())) * kThreads * kVectorsPerThread + threadIdx.x;
  wait_for_previous_kernel();

  const auto loaded = make_fragment<kVectorsPerThread>([&](int i) {
    const int64_t vector = min(first + i * kThreads, job.vectors - 1);
    const int64_t row = vector / job.vectors_per_row;
    Coord at{0, 0, row, (vector - row * job.vectors_per_row) * kSize};
    if (row >= size.row) {
      const int64_t batch = row / size.row;
      at = {batch / size.inner, batch % size.inner, row % size.row, at.col};
    }
    // Without a branch on the alignment, all of a thread's loads are in flight together.
    return load_elements<kSize>(static_cast<const T*>(job.from.data) + at.dot(job.from.stride),
                                job.from.stride.col, min(size.col - at.col, int64_t{kSize}));
  });
#pragma unroll
  for (int i = 0; i < kVectorsPerThread; ++i) {
    const int64_t vector = first + i * kThreads;
    if (vector < job.vectors) store_vector(static_cast<T*>(job.to) + vector * kSize, loaded[i]);
  }
}

// Points the operand at its copy, and returns the job that makes that copy.
PackJob redirect(Operand& operand, Context& context) {
  const MatrixView from = operand.storage();
  const Coord size = operand.storage_size();
  const int64_t row_bytes = packed_row_bytes(operand);
  const MatrixView packed = allocate_matrix(size, from.dtype, row_bytes, context);
  operand.view = operand.k_major() ? packed : packed.transposed();
  const int64_t vectors_per_row = row_bytes / kVectorBytes;
  return {from, packed.data, size, vectors_per_row, size.volume() / size.col * vectors_per_row};
}

void run(const PackParams& params, DType dtype, const Context& context) {
  const int64_t blocks = params.a.blocks() + params.b.blocks();
  if (blocks == 0) return;
  const auto kernel = size_of(dtype) == 2   ? pack_kernel<uint16_t>
                      : size_of(dtype) == 4 ? pack_kernel<uint32_t>
                                            : pack_kernel<uint64_t>;
  launch(kernel, {blocks, kThreads}, params, context);
}

}  // namespace

void pack_operands(Problem& problem, bool packs_a, bool packs_b, Context& context) {
  if (is_fp8(problem.a.view.dtype)) {
    if (packs_a) pack_fp8(problem.a, nullptr, context);
    if (packs_b) pack_fp8(problem.b, nullptr, context);
    return;
  }
  run({packs_a ? redirect(problem.a, context) : PackJob{},
       packs_b ? redirect(problem.b, context) : PackJob{}},
      problem.a.view.dtype, context);
  for (Operand* operand : {&problem.a, &problem.b}) {
    for (Operand& segment : operand->segments) {
      segment.needed_k_major = operand->k_major();
      if (!segment.is_aligned()) run({redirect(segment, context)}, segment.view.dtype, context);
    }
  }
}

}  // namespace torch_ext::gemm
