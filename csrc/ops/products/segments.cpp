#include "ops/products/segments.h"

#include <ATen/ops/zeros.h>

#include "ops/common/layer_checks.h"
#include "ops/common/steps.h"
#include "ops/products/gemm_operator.h"

namespace torch_ext::ops {
namespace {

void multiply_one_by_one(const Segments& segments, const Tensor& out) {
  const auto& [inputs, weights, bias] = segments;
  int64_t first = 0;
  for (int64_t n = 0; n < segments.across(); ++n) {
    const int64_t cols = weights[n].size(0);
    GemmArgs args{.bias =
                      given(bias) ? OptionalTensor(bias->narrow(0, first, cols)) : std::nullopt};
    for (int64_t k = 0; k < std::ssize(inputs); ++k) {
      if (k > 0) {
        args.out_dtype = at::toOpMathType(args.a.scalar_type());
        args = {.scaling = {.c = run_gemm(args)}};
      }
      args.a = inputs[k];
      args.b = weights[k * segments.across() + n].t();
    }
    run_gemm_into(args, out.narrow(1, first, cols));
    first += padded_to_lines(cols, inputs[0].scalar_type()).expect_int();
  }
}

// For the tests: the blocks have only segments of one size.
Tensor segmented_gemm(at::TensorList inputs, at::TensorList weights, const OptionalTensor& bias) {
  constexpr const char* kOp = "_segmented_gemm";
  const KernelGuard guard;
  TORCH_CHECK(!inputs.empty() && !weights.empty() && weights.size() % inputs.size() == 0, kOp,
              ": expected equally many weights for each input");
  const Segments segments{inputs, weights, bias};
  c10::SymInt cols = 0;
  for (int64_t i = 0; i < std::ssize(weights); ++i) {
    const Tensor& input = inputs[i / segments.across()];
    check_operands(kOp, {"inputs[0]", inputs[0]}, {"input", input});
    check_layer(kOp, input, {"weight", weights[i]});
    TORCH_CHECK(input.dim() == 2 && input.size(0) == inputs[0].size(0) &&
                    weights[i].size(0) == weights[i % segments.across()].size(0),
                kOp, ": expected matrices whose products can be added");
    if (i < segments.across())
      cols = padded_to_lines(cols, input.scalar_type()) + weights[i].size(0);
  }
  if (given(bias)) check_bias(kOp, {"bias", *bias}, cols, {"input", inputs[0]});
  Tensor out = at::zeros({inputs[0].size(0), cols.expect_int()}, inputs[0].options());
  multiply_segments(segments, out);
  return out;
}

}  // namespace

void multiply_segments(const Segments& segments, const Tensor& out) {
  if (out.numel() == 0) return;
  if constexpr (kHasCuda) {
    if (out.is_cuda()) return multiply_segments_cuda(segments, out);
  }
  multiply_one_by_one(segments, out);
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  library.def("_segmented_gemm(Tensor[] inputs, Tensor[] weights, Tensor? bias) -> Tensor",
              TORCH_FN(segmented_gemm));
}

}  // namespace torch_ext::ops
