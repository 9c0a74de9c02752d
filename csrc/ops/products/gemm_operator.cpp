// Schemas and checks of gemm, and linear and autocast, which only rearrange its arguments.
#include "ops/products/gemm_operator.h"

#include "ops/common/layer_checks.h"
#include "ops/common/overlap.h"
#include "ops/products/autocast.h"
#include "ops/products/scaled.h"

namespace torch_ext::ops {
namespace {

// Keeps the partials of a single tile within the workspace's bound.
constexpr int64_t kMaxSplitK = 256;

c10::SymDimVector product_shape(const Tensor& a, const Tensor& b) {
  TORCH_CHECK(a.dim() >= 2, "gemm: expected a of shape [..., M, K], got ", a.sym_sizes());
  TORCH_CHECK(b.dim() >= 2, "gemm: expected b of shape [..., K, N], got ", b.sym_sizes());
  TORCH_SYM_CHECK(a.sym_size(-1).sym_eq(b.sym_size(-2)), "gemm: expected b of shape [..., ",
                  a.sym_size(-1), ", N] for a of shape ", a.sym_sizes(), ", got ", b.sym_sizes());
  c10::SymDimVector shape;
  for (int64_t d = -std::max(a.dim(), b.dim()); d < -2; ++d) {
    const c10::SymInt of_a = d >= -a.dim() ? a.sym_size(d) : 1;
    const c10::SymInt of_b = d >= -b.dim() ? b.sym_size(d) : 1;
    if (!is_known_one(of_a) && !is_known_one(of_b)) {
      TORCH_SYM_CHECK(of_a.sym_eq(of_b), "gemm: expected the batch dimensions of a and b to ",
                      "broadcast, got shapes ", a.sym_sizes(), " and ", b.sym_sizes());
    }
    shape.push_back(is_known_one(of_a) ? of_b : of_a);
  }
  shape.append({a.sym_size(-2), b.sym_size(-1)});
  return shape;
}

// `a` is the input, `b` the weight and `c` the residual.
void check_linear(const GemmArgs& args) {
  const Tensor& input = args.a;
  const Tensor& weight = args.b;
  check_layer("linear", input, {"weight", weight});
  if (given(args.scaling.c)) check_residual("linear", *args.scaling.c, input, weight);
}

// As in PyTorch, a bias may have any shape that broadcasts to the result.
void normalise_bias(GemmArgs& args) {
  const c10::SymInt cols = args.b.sym_size(0);
  if (!given(args.bias)) return;
  const Tensor bias = *args.bias;
  if (bias.dim() == 1 && (is_known_one(cols) || !is_known_one(bias.sym_size(0)))) return;
  c10::SymDimVector shape(args.a.sym_sizes());
  shape.back() = cols;
  if (shape.size() == 1) shape.insert(shape.begin(), 1);
  check_broadcasts_to("linear", {"bias", bias}, shape);
  const auto sizes = bias.sym_sizes();
  if (bias.dim() == 0 || std::all_of(sizes.begin(), sizes.end() - 1, is_known_one)) {
    args.bias = bias.reshape({-1}).expand_symint({cols});
    return;
  }
  TORCH_CHECK(!given(args.scaling.c), "linear: expected bias of shape [", cols,
              "] beside a residual, got ", sizes);
  args.scaling = {.c = std::exchange(args.bias, std::nullopt), .alpha = args.scaling.alpha};
}

template <auto kProduct>
Tensor linear_of(GemmArgs args, Uncast uncast) {
  if (args.b.dim() == 1) {
    args.b = args.b.unsqueeze(0);
    if (given(args.scaling.c)) args.scaling.c = args.scaling.c->unsqueeze(-1);
    // Not squeeze, through which the residual's gradient would be a view of the caller's.
    return linear_of<kProduct>(std::move(args), {uncast.a, {}}).select(-1, 0);
  }
  check_linear(args);
  normalise_bias(args);
  // Not t(), which only dispatches once more.
  args.b = args.b.transpose(0, 1);
  if (uncast.b.defined()) uncast.b = uncast.b.transpose(0, 1);
  if (args.a.dim() > 1) return kProduct(args, uncast);
  args.a = args.a.unsqueeze(0);
  return kProduct(args, {{}, uncast.b}).squeeze(0);
}

template <class Alpha, class Beta>
ScaledArgs pack_public_gemm(const Tensor& a, const Tensor& b, const OptionalTensor& c,
                            const Alpha& alpha, const Beta& beta, const OptionalTensor& bias,
                            ActivationName activation, OptionalDtype out_dtype,
                            std::optional<int64_t> split_k, const OptionalTensor& a_scale,
                            const OptionalTensor& b_scale) {
  return {{a,
           b,
           {c, to_factor(alpha), to_factor(beta)},
           bias,
           out_dtype,
           split_k,
           parse_activation(activation)},
          a_scale,
          b_scale};
}

template <class Alpha, class Beta>
using PublicGemm = PublicProduct<GemmArgs, pack_public_gemm<Alpha, Beta>>;

}  // namespace

ResultSpec GemmArgs::check(OptionalDtype dtype_of_out) const {
  check_operands(kCaller, first(), {"b", b});
  return check_beyond_operand_types(dtype_of_out);
}

ResultSpec GemmArgs::check_beyond_operand_types(OptionalDtype dtype_of_out) const {
  ResultSpec result = check_epilogue(kCaller, product_shape(a, b), dtype_of_out);
  if (given(bias)) check_bias(kCaller, {"bias", *bias}, result.shape.back(), first());
  const int64_t slices = split_k.value_or(1);
  TORCH_CHECK(1 <= slices && slices <= kMaxSplitK,
              "gemm: expected split_k to be None or from 1 to ", kMaxSplitK, ", got ", slices);
  return result;
}

ResultSpec GemmArgs::check_epilogue(const char* op, c10::SymDimVector shape,
                                    OptionalDtype dtype_of_out) const {
  const at::ScalarType usual = is_fp8(a.scalar_type()) ? at::kBFloat16 : a.scalar_type();
  ResultSpec result{std::move(shape), out_dtype.value_or(dtype_of_out.value_or(usual))};
  check_operand_or_float(op, out_dtype ? "out_dtype" : "out", result.dtype, a);
  if (given(scaling.c)) check_operand_or_float(op, "c", scaling.c->scalar_type(), a);
  check_scaling(op, scaling, result.shape, first());
  return result;
}

void GemmArgs::check_memory(const Tensor& out, const char* op) const {
  check_scaling_memory(op, scaling, out);
  check_no_overlap(op, out, first());
  check_no_overlap(op, out, {"b", b});
  if (given(bias)) check_no_overlap(op, out, {"bias", *bias});
}

void run_gemm_into(const GemmArgs& args, const Tensor& out) {
  call_flat(args, GemmOperator::call_out, out);
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  const std::string options =
      "Tensor? bias, Tensor? alpha_tensor, Tensor? beta_tensor, float alpha, float beta, "
      "ScalarType? out_dtype, int? split_k, str? activation";
  define_product<GemmArgs>(library, "Tensor a, Tensor b, Tensor? c, " + options);
  // Autograd calls it on plain tensors only, so no trace records it.
  library.def(
      ("_gemm_with_product(Tensor a, Tensor b, Tensor? c, " + options + ") -> (Tensor, Tensor)")
          .c_str());
  define_public_overloads<PublicGemm>(
      library, "gemm", "Tensor a, Tensor b, Tensor? c=None",
      "Tensor? bias=None, str? activation=None, ScalarType? out_dtype=None, int? split_k=None, "
      "Tensor? a_scale=None, Tensor? b_scale=None");
  // Autocast acts on these and never on _gemm, which a compiled backward pass calls. linear is
  // an operator of its own, so that the cast weight is cached before it is transposed.
  for (const char* head : {"_gemm_autocast(Tensor a, Tensor b, Tensor? c, ",
                           "_linear(Tensor input, Tensor weight, Tensor? residual, ",
                           "_fp8_linear(Tensor input, Tensor weight, Tensor? residual, "}) {
    library.def((head + options + ") -> Tensor").c_str(), {at::Tag::pt2_compliant_tag});
  }
  implement_outer<GemmArgs, run_gemm_with_uncast>(library, "_gemm_autocast");
  implement_outer<GemmArgs, linear_of<run_gemm_with_uncast>>(library, "_linear");
  implement_outer<GemmArgs, linear_of<fp8_product>>(library, "_fp8_linear");
}

}  // namespace torch_ext::ops
