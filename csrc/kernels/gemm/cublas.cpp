#include "kernels/gemm/cublas.h"

#include <algorithm>

#include "kernels/reduce/splitk.h"

namespace torch_ext::gemm {
namespace {

// Some cuBLAS kernels put the batch on a grid dimension of 16 bits.
constexpr int64_t kMaxBatch = 65535;

void check_cublas(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw std::runtime_error(std::string("torch_ext: cuBLAS error: ") +
                           cublasGetStatusString(status));
}

cudaDataType_t data_type(DType dtype) {
  if (dtype == DType::Half) return CUDA_R_16F;
  if (dtype == DType::BFloat16) return CUDA_R_16BF;
  return dtype == DType::Float ? CUDA_R_32F : CUDA_R_64F;
}

int64_t leading_dimension(const MatrixView& matrix, const Coord& size) {
  return size.row > 1 ? matrix.stride.row : round_up(size.col, kVectorBytes);
}

// By default cuBLAS may round its own split-K partials to the result's 16 bits.
class FullPrecisionPartials {
 public:
  explicit FullPrecisionPartials(cublasHandle_t handle) : handle_(handle) {
    check_cublas(cublasGetMathMode(handle, &saved_));
    const auto mode =
        static_cast<cublasMath_t>(saved_ | CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION);
    check_cublas(cublasSetMathMode(handle, mode));
  }
  FullPrecisionPartials(const FullPrecisionPartials&) = delete;
  FullPrecisionPartials& operator=(const FullPrecisionPartials&) = delete;
  ~FullPrecisionPartials() { cublasSetMathMode(handle_, saved_); }

 private:
  cublasHandle_t handle_;
  cublasMath_t saved_ = CUBLAS_DEFAULT_MATH;
};

// cuBLAS is column-major, so it is asked for the transpose, b * a^T.
void multiply(const Problem& problem, const MatrixView& product, cublasHandle_t handle) {
  const auto& [size, a, b, output, allow_tf32] = problem;
  const bool is_double = a.view.dtype == DType::Double;
  static constexpr float kFloats[] = {0, 1};
  static constexpr double kDoubles[] = {0, 1};
  const auto constant = [is_double](int value) -> const void* {
    if (is_double) return &kDoubles[value];
    return &kFloats[value];
  };
  const FullPrecisionPartials mode(handle);
  for (Coord at; at.outer < size.outer; ++at.outer) {
    for (at.inner = 0; at.inner < size.inner; at.inner += kMaxBatch) {
      check_cublas(cublasGemmStridedBatchedEx_64(
          handle, b.k_major() ? CUBLAS_OP_T : CUBLAS_OP_N, a.k_major() ? CUBLAS_OP_N : CUBLAS_OP_T,
          size.col, size.row, problem.k(), constant(1), b.view.address(at), data_type(b.view.dtype),
          leading_dimension(b.storage(), b.storage_size()), b.view.stride.inner, a.view.address(at),
          data_type(a.view.dtype), leading_dimension(a.storage(), a.storage_size()),
          a.view.stride.inner, constant(0), product.address(at), data_type(product.dtype),
          leading_dimension(product, size), product.stride.inner,
          std::min(size.inner - at.inner, kMaxBatch),
          is_double ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
    }
  }
}

MatrixView allocate_product(const Problem& problem, const Coord& size, Context& context) {
  const DType dtype = problem.a.view.dtype == DType::Double ? DType::Double : DType::Float;
  return allocate_matrix(size, dtype, kVectorBytes, context);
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

void run_cublas(const Problem& problem, cublasHandle_t handle, Context& context) {
  const Coord& size = problem.size;
  const Output& output = problem.output;
  // cuBLAS cannot narrow an fp64 product.
  const bool narrows = size_of(output.out.dtype) < size_of(problem.a.view.dtype);
  if (!narrows && output.alpha.is_number(1) && !output.c && !output.bias &&
      output.activation == Activation::None && output.out.has_aligned_rows(size.col)) {
    multiply(problem, output.out, handle);
    return;
  }
  const MatrixView product = allocate_product(problem, size, context);
  multiply(problem, product, handle);
  reduce::splitk_reduce(size, {product, 1, 0}, output, context);
}

void run_cublas_batch_invariant(const Problem& problem, cublasHandle_t handle, Context& context) {
  constexpr int64_t kBlockRows = 256;
  const auto& [size, a, b, output, allow_tf32] = problem;
  const auto with_rows = [](Coord coord, int64_t rows) {
    coord.row = rows;
    return coord;
  };
  const MatrixView block =
      allocate_matrix(with_rows(a.size, kBlockRows), a.view.dtype, kVectorBytes, context);
  const Problem fixed{with_rows(size, kBlockRows), {block, size, kBlockRows, problem.k()}, b, {}};
  const MatrixView product = allocate_product(problem, fixed.size, context);
  for (int64_t row = 0; row < size.row; row += kBlockRows) {
    // Past the last row the block holds leftovers, whose products are not used.
    const int64_t rows = std::min(kBlockRows, size.row - row);
    reduce::splitk_reduce(with_rows(a.size, rows), {from_row(a.view, row), 1, 0}, {.out = block},
                          context);
    multiply(fixed, product, handle);
    reduce::splitk_reduce(with_rows(size, rows), {product, 1, 0}, from_row(output, row), context);
  }
}

}  // namespace torch_ext::gemm
