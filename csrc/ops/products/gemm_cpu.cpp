// gemm on the CPU. The product is ATen's, unless that would be slow or must be batch invariant.
#include <ATen/OpMathType.h>
#include <ATen/ops/addmm_cpu_dispatch.h>
#include <ATen/ops/matmul.h>
#include <ATen/ops/mm_cpu_dispatch.h>
#include <ATen/ops/stack.h>

#include "ops/products/cpu_dots.h"
#include "ops/products/gemm_operator.h"

namespace torch_ext::ops {
namespace {

// So few rows that widening a 16-bit b for BLAS takes longer than plain dot products with it.
bool is_thin(const Tensor& b, const Tensor& out) {
  constexpr int64_t kFewRows = 16;
  return b.element_size() == 2 && b.dim() == 2 && b.stride(0) == 1 &&
         out.numel() <= kFewRows * out.size(-1);
}

// Without oneDNN's help, ATen multiplies 16-bit matrices in plain loops.
bool aten_is_fast_in(at::ScalarType dtype) {
  const auto ask = [](const char* name) {
    const auto op = c10::Dispatcher::singleton().findSchema({name, ""});
    return op && op->typed<bool()>().call();
  };
  static const bool in_bf16 = ask("mkldnn::_is_mkldnn_bf16_supported");
  static const bool in_fp16 = ask("mkldnn::_is_mkldnn_fp16_supported");
  if (c10::elementSize(dtype) > 2) return true;
  return at::globalContext().userEnabledMkldnn() && (dtype == at::kHalf ? in_fp16 : in_bf16);
}

// Autocast's case: 16-bit operands with an fp32 bias, which addmm refuses.
Tensor linear_by_onednn(const Tensor& input, const Tensor& weight, const Tensor& bias) {
  static const auto op =
      c10::Dispatcher::singleton().findSchemaOrThrow("mkldnn::_linear_pointwise", "");
  const c10::List<std::optional<at::Scalar>> no_scalars;
  torch::jit::Stack stack{input, weight, bias.contiguous(), "none", no_scalars, ""};
  op.callBoxed(stack);
  return stack[0].toTensor();
}

// A layer's product and bias by one call of ATen, in the operands' type. Returns false if that is
// slow, or would round twice.
bool run_as_layer(const GemmArgs& args, const Tensor& out) {
  const Tensor& b = args.b;
  const at::ScalarType dtype = b.scalar_type();
  const bool rounds_early = c10::elementSize(dtype) == 2 && is_smooth(args.activation);
  const bool has_other_bias = given(args.bias) && args.bias->scalar_type() != dtype;
  const bool is_fast = has_other_bias ? b.element_size() == 2 && aten_is_fast_in(dtype)
                                      : aten_is_fast_in(dtype) || is_thin(b, out);
  if (args.split_k || b.dim() != 2 || b.size(0) == 0 || given(args.scaling.c) ||
      args.scaling.alpha.host_value() != 1 || out.scalar_type() != dtype || !out.is_contiguous() ||
      rounds_early || !is_fast) {
    return false;
  }
  const auto as_matrix = [](const Tensor& x) { return x.dim() == 2 ? x : x.flatten(0, -2); };
  Tensor result = as_matrix(out);
  if (has_other_bias) {
    result.copy_(linear_by_onednn(as_matrix(args.a), b.t(), *args.bias));
  } else if (given(args.bias)) {
    at::cpu::addmm_out(result, *args.bias, as_matrix(args.a), b);
  } else {
    at::cpu::mm_out(result, as_matrix(args.a), b);
  }
  if (args.pre_activation.defined()) args.pre_activation.copy_(out);
  if (args.activation != Activation::None) out.copy_(activate(args.activation, out));
  return true;
}

Tensor wide_product(const GemmArgs& args, const Tensor& out) {
  const Tensor& b = args.b;
  if (args.split_k || is_thin(b, out)) return multiply_by_dots(args.a, b, out.sizes());
  const at::ScalarType wide = at::toOpMathType(b.scalar_type());
  // matmul would fold its batch dimensions otherwise for an operand that requires grad.
  return at::matmul(args.a.detach().to(wide), b.detach().to(wide));
}

void gemm_cpu(const GemmArgs& args, const Tensor& out) {
  const KernelGuard guard;
  if (args.product.defined()) args.product.copy_(wide_product(args, out));
  if (run_as_layer(args, out)) return;
  const Tensor sum = apply_scaling_cpu(
      args.product.defined() ? args.product.clone() : wide_product(args, out), args.scaling);
  if (given(args.bias)) sum.add_(*args.bias);
  if (args.pre_activation.defined()) args.pre_activation.copy_(sum);
  if (!args.split_k || args.activation == Activation::None) {
    out.copy_(activate(args.activation, sum));
    return;
  }
  // ATen's vector code rounds unlike the scalar code for its tail. A stride makes it all scalar, if
  // there are at least two elements.
  const Tensor strided = at::stack({sum, sum, sum, sum}, -1).slice(-1, 0, 4, 2);
  out.copy_(activate(args.activation, strided).select(-1, 0));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  implement_gemm<gemm_cpu>(library, c10::DispatchKey::CPU);
}

}  // namespace torch_ext::ops
