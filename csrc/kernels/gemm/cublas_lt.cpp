// cuBLAS is column-major, so it is asked for the transposed result, b * a^T.
#include "kernels/gemm/cublas_lt.h"

#include <cublasLt.h>

#include <algorithm>

namespace torch_ext::gemm {
namespace {

// Some cuBLAS kernels put the batch on a grid dimension of 16 bits.
constexpr int64_t kMaxBatch = 65535;
// What NVIDIA recommends. Only as much as the chosen kernel needs is allocated.
constexpr size_t kMaxWorkspace = size_t{32} << 20;

void check_cublas(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw std::runtime_error(std::string("torch_ext: cuBLAS error: ") +
                           cublasLtGetStatusString(status));
}

template <class Object, class Attribute, class Value>
void set(cublasStatus_t (*setter)(Object*, Attribute, const void*, size_t), Object& object,
         Attribute attribute, Value value) {
  check_cublas(setter(&object, attribute, &value, sizeof(Value)));
}

cudaDataType_t data_type(DType dtype) {
  if (dtype == DType::Half) return CUDA_R_16F;
  if (dtype == DType::BFloat16) return CUDA_R_16BF;
  return dtype == DType::Float ? CUDA_R_32F : CUDA_R_64F;
}

cublasLtMatrixLayoutOpaque_t describe_matrix(const MatrixView& matrix, const Coord& size,
                                             int64_t batch) {
  const int64_t pitch = size.row > 1 ? matrix.stride.row : round_up(size.col, kVectorBytes);
  // cuBLAS forbids it, and does not check.
  if (pitch < size.col) throw std::logic_error("torch_ext: cuBLAS was given rows that overlap");
  cublasLtMatrixLayoutOpaque_t layout;
  check_cublas(
      cublasLtMatrixLayoutInit(&layout, data_type(matrix.dtype), size.col, size.row, pitch));
  if (batch > 1) {
    const auto setter = cublasLtMatrixLayoutSetAttribute;
    set(setter, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batch));
    set(setter, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.stride.inner);
  }
  return layout;
}

cublasLtMatmulDescOpaque_t describe_operation(const Problem& problem, const Context& context) {
  const bool is_double = problem.a.view.dtype == DType::Double;
  const auto single = problem.allow_tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
  cublasLtMatmulDescOpaque_t operation;
  check_cublas(cublasLtMatmulDescInit(&operation, is_double ? CUBLAS_COMPUTE_64F : single,
                                      is_double ? CUDA_R_64F : CUDA_R_32F));
  const auto setter = cublasLtMatmulDescSetAttribute;
  if (problem.b.k_major()) set(setter, operation, CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  if (!problem.a.k_major()) set(setter, operation, CUBLASLT_MATMUL_DESC_TRANSB, CUBLAS_OP_T);
  if (problem.output.bias) {
    set(setter, operation, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set(setter, operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, problem.output.bias.data);
  }
  if (context.leaves_sms()) {
    set(setter, operation, CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, context.sm_count());
  }
  return operation;
}

cublasLtMatmulPreferenceOpaque_t describe_limits(const Alignments& alignments) {
  cublasLtMatmulPreferenceOpaque_t limits;
  check_cublas(cublasLtMatmulPreferenceInit(&limits));
  const auto setter = cublasLtMatmulPreferenceSetAttribute;
  set(setter, limits, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kMaxWorkspace);
  // The other schemes round the partials of a split K to the result's type.
  set(setter, limits, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
      CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
  set(setter, limits, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignments.b);
  set(setter, limits, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignments.a);
  set(setter, limits, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignments.out);
  set(setter, limits, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignments.out);
  return limits;
}

// A number in the type that cuBLAS scales in.
struct HostScalar {
  double wide;
  float narrow = static_cast<float>(wide);

  const void* as_for(DType operands) const {
    if (operands == DType::Double) return &wide;
    return &narrow;
  }
};

}  // namespace

bool multiply_by_cublas(const Problem& problem, const Alignments& alignments, Context& context) {
  const auto& [size, a, b, output, allow_tf32] = problem;
  const MatrixView& c = output.c ? output.c : output.out;
  const HostScalar alpha{output.alpha.value};
  const HostScalar beta{output.c ? output.beta.value : 0};
  cublasLtHandle_t handle = context.cublas_handle();
  auto operation = describe_operation(problem, context);
  auto limits = describe_limits(alignments);
  cublasLtMatmulHeuristicResult_t chosen{};
  void* workspace = nullptr;

  for (Coord at; at.inner < size.inner; at.inner += kMaxBatch) {
    const int64_t batch = std::min(size.inner - at.inner, kMaxBatch);
    auto of_a = describe_matrix(a.storage(), a.storage_size(), batch);
    auto of_b = describe_matrix(b.storage(), b.storage_size(), batch);
    auto of_c = describe_matrix(c, size, batch);
    auto of_out = describe_matrix(output.out, size, batch);
    // The first batch is the largest, so its kernel and workspace serve the rest.
    if (at.inner == 0) {
      int found = 0;
      const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
          handle, &operation, &of_b, &of_a, &of_c, &of_out, &limits, 1, &chosen, &found);
      if (status != CUBLAS_STATUS_NOT_SUPPORTED) check_cublas(status);
      if (found == 0) return false;
      if (chosen.workspaceSize > 0) workspace = context.allocate(chosen.workspaceSize);
    }
    for (at.outer = 0; at.outer < size.outer; ++at.outer) {
      check_cublas(cublasLtMatmul(handle, &operation, alpha.as_for(a.view.dtype),
                                  b.view.address(at), &of_b, a.view.address(at), &of_a,
                                  beta.as_for(a.view.dtype), c.address(at), &of_c,
                                  output.out.address(at), &of_out, &chosen.algo, workspace,
                                  chosen.workspaceSize, context.stream()));
    }
  }
  return true;
}

}  // namespace torch_ext::gemm
