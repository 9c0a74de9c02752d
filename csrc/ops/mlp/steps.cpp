// The kernels of mlp and of its private operators, around the steps that a backend supplies.
#include <ATen/OpMathType.h>

#include "ops/common/layer_checks.h"
#include "ops/mlp/mlp.h"
#include "ops/products/gemm_operator.h"

namespace torch_ext::ops {
namespace {

// `count` matrices between the layers. The kernels read whole vectors, so the padding is cleared.
Tensor allocate_hidden(int64_t count, const c10::SymInt& tokens, const c10::SymInt& inner,
                       const Tensor& like) {
  const c10::SymInt pitch = padded_to_lines(inner, like.scalar_type());
  Tensor matrices = at::empty_symint({count, tokens, pitch}, like.options());
  if (!like.is_meta() && pitch != inner) matrices.slice_symint(-1, inner).zero_();
  return matrices;
}

// One of those, without the padding; undefined if there is none.
Tensor hidden_matrix(const Tensor& matrices, int64_t index, int64_t inner) {
  if (!matrices.defined() || index < 0 || index >= matrices.size(0)) return {};
  return matrices.as_strided({matrices.size(1), inner}, {matrices.size(2), 1},
                             matrices.storage_offset() + index * matrices.stride(0));
}

std::tuple<Tensor, Tensor> mlp_forward(const MlpKernels* kernels, const MlpArgs& args,
                                       bool keeps_up) {
  const KernelGuard guard;
  const ResultSpec spec = Mlp::check(args);
  const Tensor out = at::empty_symint(spec.shape, args.input.options().dtype(spec.dtype));
  const c10::SymInt tokens = c10::multiply_integers(spec.shape.begin(), spec.shape.end() - 1);
  const int64_t count = int64_t{keeps_up} + int64_t{given(args.gate)};
  const Tensor pre_activations = allocate_hidden(count, tokens, args.up.sym_size(0), args.input);
  if (kernels == nullptr) return {out, pre_activations};

  const int64_t inner = args.up.size(0);
  const HiddenTensors tensors{
      .activation = args.activation,
      .hidden = hidden_matrix(allocate_hidden(1, tokens, inner, args.input), 0, inner),
      .up = hidden_matrix(pre_activations, keeps_up ? 0 : -1, inner),
      .gate = hidden_matrix(pre_activations, given(args.gate) ? count - 1 : -1, inner)};
  if (tensors.hidden.numel() > 0) {
    const Tensor input = as_rows(args.input);
    if (given(args.gate)) {
      run_gemm_into({.a = input, .b = args.gate->t(), .bias = args.gate_bias}, tensors.gate);
    }
    kernels->hidden_forward(input, args.up, args.up_bias, tensors);
  }
  GemmArgs down{.a = tensors.hidden, .b = args.down.t(), .bias = args.down_bias};
  if (given(args.residual)) down.scaling.c = as_rows(args.residual->expand(out.sizes()));
  run_gemm_into(down, as_rows(out));
  return {out, pre_activations};
}

// Makes sure that the kernels stay within what a caller of the private operators passed.
void check_hidden(const char* op, Named matrices, const Tensor& weight, int64_t inner_dim) {
  const Tensor& x = matrices.tensor;
  check_operands(op, matrices, {"the weight", weight});
  TORCH_CHECK(
      weight.dim() == 2 && x.dim() == 3 && x.sym_size(0) >= 1 && x.sym_size(0) <= 2 &&
          expect_equal(x.sym_size(2), padded_to_lines(weight.sym_size(inner_dim), x.scalar_type())),
      op, ": expected ", matrices.name, " as _mlp_forward gives them, got shape ", x.sym_sizes());
}

Tensor dense_and_aligned(const Tensor& x) {
  const bool is_usable = x.is_contiguous() && is_aligned(x.const_data_ptr(), kVectorBytes);
  return is_usable ? x : x.clone(at::MemoryFormat::Contiguous);
}

struct HiddenBackward {
  const MlpKernels* kernels;

  std::tuple<Tensor, Tensor, Tensor> operator()(const Tensor& grad, const Tensor& down,
                                                const Tensor& pre_activations,
                                                std::string_view activation, bool wants_hidden,
                                                OptionalDtype bias_dtype) const {
    constexpr const char* kOp = "_mlp_hidden_backward";
    const KernelGuard guard;
    check_hidden(kOp, {"pre_activations", pre_activations}, down, 1);
    check_layer(kOp, grad, {"down.T", down.t()});
    const c10::SymInt tokens = pre_activations.sym_size(1);
    TORCH_CHECK(grad.dim() == 2 && expect_equal(grad.sym_size(0), tokens), kOp,
                ": expected grad of ", tokens, " rows, got shape ", grad.sym_sizes());
    const int64_t count = pre_activations.sym_size(0).guard_int(__FILE__, __LINE__);
    const Tensor grads = allocate_hidden(count, tokens, down.sym_size(1), grad);
    Tensor hidden;
    Tensor bias_grads;
    if (wants_hidden) hidden = allocate_hidden(1, tokens, down.sym_size(1), grad);
    if (bias_dtype) {
      check_floating(kOp, "bias_dtype", *bias_dtype);
      bias_grads = at::empty_symint({count, down.sym_size(1)}, grad.options().dtype(*bias_dtype));
    }
    if (kernels == nullptr) return {grads, hidden, bias_grads};

    const auto matrix = [&](const Tensor& x, int64_t i) {
      return hidden_matrix(x, i, down.size(1));
    };
    const Tensor saved = dense_and_aligned(pre_activations);
    if (grads.numel() > 0) {
      kernels->hidden_backward(
          grad, down,
          {parse_activation_of(kOp, activation), matrix(hidden, 0), matrix(saved, 0),
           matrix(saved, 1), matrix(grads, 0), matrix(grads, 1), bias_grads});
    } else if (bias_dtype) {
      bias_grads.zero_();
    }
    return {grads, hidden, bias_grads};
  }
};

struct InputBackward {
  const MlpKernels* kernels;

  Tensor operator()(const Tensor& grads, const Tensor& up, const Tensor& gate,
                    at::ScalarType dtype) const {
    constexpr const char* kOp = "_mlp_input_backward";
    const KernelGuard guard;
    for (const Tensor* weight : {&up, &gate}) check_hidden(kOp, {"grads", grads}, *weight, 0);
    check_operand_or_float(kOp, "dtype", dtype, up);
    Tensor out = at::empty_symint({grads.sym_size(1), up.sym_size(1)}, up.options().dtype(dtype));
    if (kernels == nullptr || out.numel() == 0) return out;
    TORCH_CHECK(grads.size(0) == 2 && gate.sizes() == up.sizes(), kOp,
                ": expected two grads, and gate like up");
    const Tensor both = grads.slice(-1, 0, up.size(0));
    if (up.size(0) > 0 && kernels->chain(both, up, gate, out)) return out;
    const Tensor sum =
        run_gemm({.a = both[0], .b = up, .out_dtype = at::toOpMathType(up.scalar_type())});
    run_gemm_into({.a = both[1], .b = gate, .scaling = {.c = sum}}, out);
    return out;
  }
};

template <bool kForBackward>
struct MlpForward {
  const MlpKernels* kernels;

  std::conditional_t<kForBackward, std::tuple<Tensor, Tensor>, Tensor> operator()(
      const Tensor& input, const Tensor& up, const Tensor& down, const OptionalTensor& gate,
      const OptionalTensor& up_bias, const OptionalTensor& gate_bias,
      const OptionalTensor& down_bias, std::string_view activation, const OptionalTensor& residual,
      PrecisionName precision) const {
    const MlpArgs args = Mlp::pack(input, up, down, gate, up_bias, gate_bias, down_bias, activation,
                                   residual, precision);
    if constexpr (kForBackward) {
      TORCH_CHECK(!args.in_fp8, "_mlp_forward: expected precision to be None");
      return mlp_forward(kernels, args, true);
    } else {
      if (!args.in_fp8 || kernels == nullptr) return std::get<0>(mlp_forward(kernels, args, false));
      const KernelGuard guard;
      Mlp::check(args);
      return fp8_mlp(args, nullptr);
    }
  }
};

}  // namespace

std::tuple<Tensor, Tensor, Tensor> run_mlp_hidden_backward(const Tensor& grad, const Tensor& down,
                                                           const Tensor& pre_activations,
                                                           Activation activation, bool wants_hidden,
                                                           OptionalDtype bias_dtype) {
  static const auto op = operator_like<HiddenBackward>("_mlp_hidden_backward");
  return op.call(grad, down, pre_activations, *name_of(activation), wants_hidden, bias_dtype);
}

Tensor run_mlp_input_backward(const Tensor& grads, const Tensor& up, const Tensor& gate,
                              at::ScalarType dtype) {
  static const auto op = operator_like<InputBackward>("_mlp_input_backward");
  return op.call(grads, up, gate, dtype);
}

void implement_mlp(torch::Library& library, c10::DispatchKey backend, const MlpKernels* kernels) {
  library.impl(Mlp::kName, torch::dispatch(backend, MlpForward<false>{kernels}));
  library.impl("_mlp_forward", torch::dispatch(backend, MlpForward<true>{kernels}));
  library.impl("_mlp_hidden_backward", torch::dispatch(backend, HiddenBackward{kernels}));
  library.impl("_mlp_input_backward", torch::dispatch(backend, InputBackward{kernels}));
}

}  // namespace torch_ext::ops
