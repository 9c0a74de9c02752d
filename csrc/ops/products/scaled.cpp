// Checks, emulation and autograd of _scaled_gemm. Derivatives are those of the emulation.
#include "ops/products/scaled.h"

#include <ATen/ops/ones.h>

#include "ops/common/overlap.h"

namespace torch_ext::ops {
namespace {

// An operand, and where K lies in it.
struct ScaledOperand {
  Named values;
  const char* scale_name;
  const OptionalTensor& scale;
  int64_t k_dim;

  // PyTorch's grouped product takes the scales of rows without the dimension of K.
  Tensor full_rank_scale(bool is_grouped) const {
    const Tensor& x = values.tensor;
    const c10::DimVector ones(x.dim(), 1);
    if (!given(scale)) return at::ones(ones, x.options().dtype(at::kFloat));
    if (scale->dim() == x.dim()) return *scale;
    if (is_known_one(scale->sym_numel())) return scale->reshape(ones);
    return is_grouped && scale->dim() == x.dim() - 1 ? scale->unsqueeze(k_dim) : *scale;
  }

  void check_scale(const char* op, bool is_grouped) const {
    if (!given(scale)) return;
    check_same_device(op, {scale_name, *scale}, values);
    TORCH_CHECK(scale->scalar_type() == at::kFloat, op, ": expected ", scale_name,
                " to be torch.float32, got ", dtype_name(scale->scalar_type()));
    const Tensor& x = values.tensor;
    const Tensor full = full_rank_scale(is_grouped);
    bool fits = full.dim() == x.dim();
    for (int64_t d = -x.dim(); fits && d < -2; ++d) {
      fits = (full.sym_size(d).sym_eq(1) | full.sym_size(d).sym_eq(x.sym_size(d)))
                 .expect_true(__FILE__, __LINE__);
    }
    const c10::SymInt rows = x.sym_size(-3 - k_dim);
    const c10::SymInt k_blocks = count_blocks(x.sym_size(k_dim));
    if (fits) {
      // Blocks come only in squares, and in the operand's rank. Any other count of them may as well
      // be one scale for each group.
      const c10::SymInt of_rows = full.sym_size(-3 - k_dim);
      const c10::SymInt of_k = full.sym_size(k_dim);
      c10::SymBool holds = (of_rows.sym_eq(1) | of_rows.sym_eq(rows)) & of_k.sym_eq(1);
      if (scale->dim() == x.dim()) {
        holds = holds | ((of_rows.sym_eq(rows) | of_rows.sym_eq(count_blocks(rows))) &
                         of_k.sym_eq(k_blocks));
      }
      fits = holds.expect_true(__FILE__, __LINE__);
    }
    const auto shape = [&](const c10::SymInt& of_rows, const c10::SymInt& of_k) {
      c10::SymDimVector sizes(x.sym_sizes());
      sizes.end()[k_dim] = of_k;
      sizes.end()[-3 - k_dim] = of_rows;
      return c10::str(c10::SymIntArrayRef(sizes));
    };
    TORCH_CHECK(fits, op, ": expected ", scale_name, " to have one element, or the shape ",
                shape(rows, 1), " or ", shape(k_dim == -1 ? rows : count_blocks(rows), k_blocks),
                " for ", values.name, " of shape ", x.sym_sizes(), ", got ", scale->sym_sizes());
  }
};

std::array<ScaledOperand, 2> operands_of(const ScaledArgs& args) {
  return {{{{"a", args.product.a}, "a_scale", args.a_scale, -1},
           {{"b", args.product.b}, "b_scale", args.b_scale, -2}}};
}

const char* caller_of(const ScaledArgs& args) {
  return given(args.offsets) ? GroupedGemmArgs::kCaller : GemmArgs::kCaller;
}

GemmArgs dequantized(const ScaledArgs& args) {
  const auto [a_scale, b_scale] = full_rank_scales(args);
  GemmArgs wide = args.product;
  wide.a = dequantize(wide.a, a_scale);
  wide.b = dequantize(wide.b, b_scale);
  for (OptionalTensor* addend : {&wide.scaling.c, &wide.bias}) {
    if (given(*addend)) *addend = (*addend)->to(at::kFloat);
  }
  wide.out_dtype.reset();
  return wide;
}

Tensor wide_formula(const ScaledArgs& args) {
  const GemmArgs wide = dequantized(args);
  return given(args.offsets) ? run_grouped_gemm({wide, *args.offsets}) : run_gemm(wide);
}

Tensor scaled_formula(const ScaledArgs& args) {
  const at::ScalarType dtype = args.check().dtype;
  return wide_formula(args).to(dtype);
}

struct ScaledNode {
  enum Input : uint8_t { kA, kB, kC, kBias, kAlpha, kBeta, kAScale, kBScale, kOffsets };

  static Tensor forward(AutogradContext* context, const ScaledArgs& args,
                        const ScaledArgs& /*to*/) {
    context->save_for_backward(tensors_of(args));
    save_numbers(context, args.product.scaling);
    context->saved_data["activation"] = static_cast<int64_t>(args.product.activation);
    return run_scaled_gemm(args);
  }

  static variable_list backward(AutogradContext* context, const SavedInputs& inputs,
                                const Tensor& grad) {
    const variable_list saved = context->get_saved_variables();
    const auto [alpha, beta] = saved_factors(context, saved[kAlpha], saved[kBeta]);
    const auto activation = static_cast<Activation>(context->saved_data["activation"].toInt());
    const ScaledArgs options{.product = {.scaling = {{}, alpha, beta}, .activation = activation},
                             .offsets = as_optional(saved[kOffsets])};
    return gradients_by_formula(
        {saved.begin(), saved.begin() + kOffsets}, inputs, grad,
        [&](const variable_list& x) { return wide_formula(with_tensors(options, x)); });
  }
};

Tensor scaled_autograd(const ScaledArgs& args) {
  if (!tracks_gradient(args)) return call_below_autograd(args);
  if (has_tangent(args)) return scaled_formula(args);
  return OperatorFunction<ScaledNode>::record(args, args);
}

}  // namespace

ResultSpec ScaledArgs::check(OptionalDtype dtype_of_out) const {
  const char* const op = caller_of(*this);
  for (const ScaledOperand& operand : operands_of(*this)) {
    const at::ScalarType dtype = operand.values.tensor.scalar_type();
    TORCH_CHECK(is_fp8(dtype), op, ": expected ", operand.values.name,
                " to be float8_e4m3fn or float8_e5m2 beside a scale or an FP8 operand, got ",
                dtype_name(dtype));
  }
  check_same_device(op, {"b", product.b}, first());
  const bool is_grouped = given(offsets);
  TORCH_CHECK(!is_grouped || !product.split_k, op, ": expected no split_k beside offsets");
  ResultSpec result = is_grouped ? grouped().check_beyond_operand_types(dtype_of_out)
                                 : product.check_beyond_operand_types(dtype_of_out);
  for (const ScaledOperand& operand : operands_of(*this)) operand.check_scale(op, is_grouped);
  return result;
}

void ScaledArgs::check_memory(const Tensor& out) const {
  given(offsets) ? grouped().check_memory(out) : product.check_memory(out);
  for (const ScaledOperand& operand : operands_of(*this)) {
    if (given(operand.scale))
      check_no_overlap(caller_of(*this), out, {operand.scale_name, *operand.scale});
  }
}

ScaledArgs product_of(const Quantized& a, const Quantized& b, GemmArgs product,
                      const Tensor& offsets, const Tensor& like) {
  const auto shaped = [&](const Tensor& rows) {
    if (!like.defined() || like.dim() <= 2) return rows;
    return rows.unflatten_symint(0, like.sym_sizes().slice(0, like.dim() - 1));
  };
  product.a = shaped(a.values);
  product.b = b.values.mT();
  product.b_shares = b.grain == Grain::Shared;
  return {std::move(product), shaped(a.scales.mT()), b.scales, as_optional(offsets), true};
}

std::pair<Tensor, Tensor> full_rank_scales(const ScaledArgs& args) {
  const auto [a, b] = operands_of(args);
  return {a.full_rank_scale(given(args.offsets)), b.full_rank_scale(given(args.offsets))};
}

void emulate_scaled_gemm(const ScaledArgs& args, const Tensor& out) {
  const KernelGuard guard;
  if (!args.product.pre_activation.defined()) {
    out.copy_(wide_formula(args));
    return;
  }
  const GemmArgs wide = dequantized(args);
  const auto [result, pre_activation] =
      given(args.offsets) ? run_with_pre_activation<GroupedGemmArgs>({wide, *args.offsets})
                          : run_with_pre_activation(wide);
  out.copy_(result);
  args.product.pre_activation.copy_(pre_activation);
}

Tensor SharedScalesProduct::run() const {
  ScaledArgs args = *this;
  args.product.b_shares = true;
  Tensor out = ScaledOperator<ScaledArgs>::allocate_result(args);
  if (out.is_meta() || out.numel() == 0) return out;
  if constexpr (kHasCuda) {
    if (out.is_cuda()) scaled_gemm_cuda(args, out);
  }
  if (!out.is_cuda()) emulate_scaled_gemm(args, out);
  return out;
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  using enum c10::DispatchKey;
  const std::string arguments =
      "Tensor a, Tensor b, Tensor? c, Tensor? bias, Tensor? alpha_tensor, Tensor? beta_tensor, "
      "float alpha, float beta, ScalarType? out_dtype, int? split_k, str? activation, "
      "Tensor? a_scale, Tensor? b_scale, Tensor? offsets, bool on_blocks";
  define_product<ScaledArgs>(library, arguments);
  define_step<SharedScalesProduct>(library, "(" + arguments + ") -> Tensor");
  implement_product<ScaledArgs, emulate_scaled_gemm>(library, CPU);
  implement_packed<ScaledArgs, scaled_autograd>(library, Autograd);
  implement_packed<ScaledArgs, scaled_formula>(library, FuncTorchDynamicLayerFrontMode);
  library.impl(name_with_pre_activation<ScaledArgs>().c_str(),
               torch::dispatch(Autograd, torch::autograd::autogradNotImplementedFallback()));
}

}  // namespace torch_ext::ops
