#include "kernels/gemm/cublas.h"

#include <algorithm>

#include "kernels/gemm/pack.h"
#include "kernels/reduce/splitk.h"

namespace torch_ext::gemm {
namespace {

// The tensor cores' fast kernels need aligned rows. For a thin or small product, a copy that
// aligns them costs more than it gains.
bool gains_from_aligned_copies(const Problem& problem) {
  const Coord& size = problem.size;
  const bool uses_tensor_cores = size_of(problem.a.view.dtype) == 2 || problem.allow_tf32;
  return uses_tensor_cores && std::min({size.row, size.col, problem.k()}) >= 128 &&
         size.volume() >= (int64_t{1} << 30) / problem.k();
}

// What cuBLAS is promised for a matrix. The address has no part in it, so neither has it in the
// result's bits: a matrix that falls short is copied.
int alignment_for(const Problem& problem, const MatrixView& matrix, const Coord& size) {
  const bool stays = matrix.has_plain_rows(size) && !gains_from_aligned_copies(problem);
  return stays ? matrix.stride_alignment() : kVectorBytes;
}

int alignment_for(const Problem& problem, const Operand& operand) {
  return alignment_for(problem, operand.storage(), operand.storage_size());
}

bool is_usable(const MatrixView& matrix, const Coord& size, int alignment) {
  return matrix.has_plain_rows(size) && matrix.stride_alignment() >= alignment &&
         is_aligned(matrix.data, alignment);
}

// The linear epilogue of `from`, which copies and converts it.
void pass_through(const Coord& size, const MatrixView& from, const Output& output,
                  Context& context) {
  reduce::splitk_reduce(size, {from, 1, 0}, output, context);
}

// Whether the result is still rounded once if cuBLAS stores it in its own type. ReLU commutes with
// that rounding. cuBLAS does not promise to leave out a NaN beside a 0 that it reads on the device.
bool cublas_can_round(const Problem& problem) {
  const Output& output = problem.output;
  const auto is_no_wider = [&](const MatrixView& view) {
    return !view || size_of(view.dtype) <= size_of(output.out.dtype);
  };
  return output.alpha.pointer == nullptr && (!output.c || output.beta.pointer == nullptr) &&
         (!is_smooth(output.activation) || size_of(output.out.dtype) > 2) &&
         is_no_wider(problem.a.view) && is_no_wider(output.c) && is_no_wider(output.bias) &&
         output.bias.stride.row == 0;
}

// cuBLAS's kernels for ragged matrices round before they add a bias, though not before they add c.
bool rounds_before_bias(const Problem& problem, const Alignments& alignments) {
  const int64_t widths =
      problem.size.col | problem.a.storage_size().col | problem.b.storage_size().col;
  return size_of(problem.output.out.dtype) == 2 &&
         (widths * 2 % kVectorBytes != 0 ||
          std::min({alignments.a, alignments.b, alignments.out}) < kVectorBytes);
}

MatrixView copy_of(const MatrixView& matrix, const Coord& size, DType dtype, Context& context) {
  const MatrixView copy = allocate_matrix(size, dtype, kVectorBytes, context);
  pass_through(size, matrix, {.out = copy}, context);
  return copy;
}

// Returns false, having left the result alone, if cuBLAS cannot do it.
bool run_with_cublas_epilogue(Problem problem, Alignments alignments, Context& context) {
  const Coord& size = problem.size;
  const Output wanted = problem.output;
  const DType dtype = wanted.out.dtype;
  Output& output = problem.output;
  alignments.out = alignment_for(problem, wanted.out, size);
  const bool bias_goes_as_c = output.bias && rounds_before_bias(problem, alignments);
  if (bias_goes_as_c && output.c) return false;
  // cuBLAS takes no rows that overlap, so this c is copied out to the result's size below.
  if (bias_goes_as_c) output = {.out = output.out, .c = output.bias, .alpha = output.alpha};
  const bool is_staged = !is_usable(wanted.out, size, alignments.out);
  if (is_staged) output.out = allocate_matrix(size, dtype, kVectorBytes, context);

  // In place, cuBLAS rounds the product and then adds it to memory.
  const bool rounds_twice = output.c.data == output.out.data && size_of(dtype) == 2;
  if (output.c &&
      (output.c.dtype != dtype || rounds_twice || !is_usable(output.c, size, alignments.out))) {
    output.c = copy_of(output.c, size, dtype, context);
  }
  const Coord row{1, 1, 1, size.col};
  if (output.bias && (output.bias.dtype != dtype || !is_usable(output.bias, row, kVectorBytes))) {
    output.bias = copy_of(output.bias, row, dtype, context);
  }
  if (!multiply_by_cublas(problem, alignments, context)) return false;
  // cuBLAS's own ReLU would turn a NaN into 0.
  if (is_staged || wanted.activation != Activation::None) {
    pass_through(size, output.out,
                 {.out = wanted.out,
                  .activation = wanted.activation,
                  .pre_activation = wanted.pre_activation},
                 context);
  }
  return true;
}

MatrixView allocate_product(const Problem& problem, const Coord& size, Context& context) {
  const DType dtype = problem.a.view.dtype == DType::Double ? DType::Double : DType::Float;
  return allocate_matrix(size, dtype, kVectorBytes, context);
}

void multiply_into(const MatrixView& product, Problem problem, const Alignments& alignments,
                   Context& context) {
  problem.output = {.out = product};
  if (!multiply_by_cublas(problem, alignments, context)) {
    throw std::runtime_error("torch_ext: cuBLAS has no kernel for this product on this GPU");
  }
}

MatrixView from_row(MatrixView matrix, int64_t row) {
  if (matrix) matrix.data = matrix.address({.row = row});
  return matrix;
}

Output from_row(Output output, int64_t row) {
  for (MatrixView* view : {&output.out, &output.c, &output.pre_activation}) {
    *view = from_row(*view, row);
  }
  return output;
}

}  // namespace

std::optional<Cut> cut_for_cublas(const Problem& problem) {
  if (!gains_from_aligned_copies(problem)) return std::nullopt;
  const auto& [size, a, b, output, allow_tf32] = problem;
  const int vector = kVectorBytes / size_of(a.view.dtype);
  const bool is_plain = output.out.dtype == DType::Float && output.alpha.is_number(1) &&
                        output.activation == Activation::None && !output.pre_activation;
  for (const auto& [axis, length, lies_in_rows] :
       {std::tuple(Axis::Cols, size.col, true), std::tuple(Axis::Rows, size.row, !a.k_major()),
        std::tuple(Axis::Sum, problem.k(), is_plain && (a.k_major() || b.k_major()))}) {
    if (lies_in_rows && length % vector != 0) return Cut{axis, length - length % vector};
  }
  return std::nullopt;
}

bool cublas_packs(const Problem& problem, const Operand& operand) {
  return !is_usable(operand.storage(), operand.storage_size(), alignment_for(problem, operand));
}

void run_cublas(Problem problem, Context& context, const MatrixView& kept_product) {
  const Alignments alignments{alignment_for(problem, problem.a), alignment_for(problem, problem.b)};
  pack_operands(problem, cublas_packs(problem, problem.a), cublas_packs(problem, problem.b),
                context);
  if (!kept_product && cublas_can_round(problem) &&
      run_with_cublas_epilogue(problem, alignments, context)) {
    return;
  }
  const MatrixView product = allocate_product(problem, problem.size, context);
  multiply_into(product, problem, alignments, context);
  if (kept_product) pass_through(problem.size, product, {.out = kept_product}, context);
  pass_through(problem.size, product, problem.output, context);
}

void run_cublas_batch_invariant(Problem problem, Context& context) {
  constexpr int64_t kBlockRows = 256;
  pack_operands(problem, false, !problem.b.is_aligned(), context);
  const auto& [size, a, b, output, allow_tf32] = problem;
  const auto with_rows = [](Coord coord, int64_t rows) {
    coord.row = rows;
    return coord;
  };
  const MatrixView block =
      allocate_matrix(with_rows(a.size, kBlockRows), a.view.dtype, kVectorBytes, context);
  const Problem fixed{
      with_rows(size, kBlockRows), {block, size, kBlockRows, problem.k()}, b, {}, allow_tf32};
  const MatrixView product = allocate_product(problem, fixed.size, context);
  for (int64_t row = 0; row < size.row; row += kBlockRows) {
    // Past the last row the block holds leftovers, whose products are not used.
    const int64_t rows = std::min(kBlockRows, size.row - row);
    pass_through(with_rows(a.size, rows), from_row(a.view, row), {.out = block}, context);
    multiply_into(product, fixed, {}, context);
    pass_through(with_rows(size, rows), product, from_row(output, row), context);
  }
}

}  // namespace torch_ext::gemm
