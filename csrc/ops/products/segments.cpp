#include "ops/products/segments.h"

#include <ATen/ops/zeros.h>

#include "ops/common/layer_checks.h"
#include "ops/common/steps.h"
#include "ops/products/gemm_operator.h"

namespace torch_ext::ops {
namespace {

void multiply_one_by_one(const Segments& segments, const Tensor& out) {
  const auto& [inputs, weights, bias, terms] = segments;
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
    const Tensor part = out.narrow(1, first, cols);
    run_gemm_into(args, part);
    if (terms && terms.weights[n].numel() > 0) {
      run_gemm_into({.a = terms.inputs[n], .b = terms.weights[n].t(), .scaling = {.c = part}},
                    part);
    }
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

struct SumOfLayers {
  static constexpr const char* kName = "_sum_of_layers";
  variable_list grads, weights;
  at::ScalarType dtype = at::kFloat;

  static auto fields(auto& x) { return std::tie(x.grads, x.weights, x.dtype); }

  void check() const {
    TORCH_CHECK(!grads.empty() && weights.size() == grads.size(), kName,
                ": expected a weight for each gradient");
    for (size_t i = 0; i < grads.size(); ++i) {
      check_operands(kName, {"grads[0]", grads[0]}, {"grad", grads[i]});
      check_layer(kName, grads[i], {"weight.T", weights[i].t()});
      check_shape(kName, {"grad", grads[i]}, {grads[0].sym_size(0), weights[i].sym_size(0)});
      check_shape(kName, {"weight", weights[i]}, {weights[i].sym_size(0), weights[0].sym_size(1)});
    }
    check_operand_or_float(kName, "dtype", dtype, grads[0]);
  }

  Tensor run() const {
    check();
    const auto is_whole = [&](int64_t count) {
      return count * grads[0].element_size() % kVectorBytes == 0;
    };
    // Its copy would be as large as itself.
    const auto is_odd = [&](const Tensor& x) {
      return !is_whole(x.size(1)) && !is_whole(x.stride(0));
    };
    Tensor sum;
    if (!grads[0].is_meta() && std::ranges::any_of(grads, is_odd)) {
      for (size_t i = 0; i < grads.size(); ++i) {
        // Rounded once, as in one product, since a compiler may change the strides.
        const at::ScalarType wide = at::toOpMathType(grads[i].scalar_type());
        sum = run_gemm({.a = grads[i],
                        .b = weights[i],
                        .scaling = {.c = as_optional(sum)},
                        .out_dtype = i + 1 < grads.size() ? wide : dtype});
      }
      return sum;
    }
    sum = at::empty_symint({grads[0].sym_size(0), weights[0].sym_size(1)},
                           grads[0].options().dtype(dtype));
    if (sum.is_meta()) return sum;
    variable_list rows = grads, matrices = weights;
    for (Tensor& x : rows) {
      const bool has_rows = x.stride(1) == 1 && x.stride(0) >= x.size(1);
      if (!has_rows || !is_whole(x.stride(0)) || !is_whole(x.storage_offset())) {
        x = x.clone(at::MemoryFormat::Contiguous);
      }
    }
    for (Tensor& x : matrices) x = x.t();
    multiply_segments({rows, matrices}, sum);
    return sum;
  }
};

}  // namespace

void Terms::check(const char* op, const Tensor& input, at::TensorList layers) const {
  TORCH_CHECK(weights.size() == inputs.size() && (!*this || inputs.size() == layers.size()), op,
              ": expected no terms, or one for each layer");
  const c10::SymInt rows = c10::multiply_integers(input.sym_sizes().slice(0, input.dim() - 1));
  for (size_t i = 0; i < inputs.size(); ++i) {
    check_operands(op, {"input", input}, {"a term's input", inputs[i]});
    check_layer(op, inputs[i], {"a term's weight", weights[i]});
    check_shape(op, {"a term's input", inputs[i]}, {rows, weights[i].sym_size(1)});
    if (TORCH_GUARD_OR_FALSE(weights[i].sym_size(1).sym_eq(0))) continue;
    check_shape(op, {"a term's weight", weights[i]},
                {layers[i].sym_size(0), weights[i].sym_size(1)});
  }
}

Tensor sum_of_layers(const variable_list& grads, const variable_list& weights,
                     at::ScalarType dtype) {
  if (grads.size() == 1) return run_gemm({.a = grads[0], .b = weights[0], .out_dtype = dtype});
  return call(SumOfLayers{grads, weights, dtype});
}

void multiply_segments(const Segments& segments, const Tensor& out) {
  if (out.numel() == 0) return;
  if constexpr (kHasCuda) {
    if (out.is_cuda()) return multiply_segments_cuda(segments, out);
  }
  multiply_one_by_one(segments, out);
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  define_step<SumOfLayers>(library,
                           "(Tensor[] grads, Tensor[] weights, ScalarType dtype) -> Tensor");
  library.def("_segmented_gemm(Tensor[] inputs, Tensor[] weights, Tensor? bias) -> Tensor",
              TORCH_FN(segmented_gemm));
}

}  // namespace torch_ext::ops
