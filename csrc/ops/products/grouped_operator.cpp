// Schemas, checks and autocast of grouped_gemm.
#include "ops/products/grouped_operator.h"

#include "ops/common/layer_checks.h"
#include "ops/common/overlap.h"
#include "ops/products/autocast.h"
#include "ops/products/scaled.h"
#include "ops/reduce/checks.h"

namespace torch_ext::ops {
namespace {

c10::SymDimVector grouped_shape(const GroupedGemmArgs& args, const c10::SymInt& groups) {
  const c10::SymIntArrayRef a = args.product.a.sym_sizes();
  const c10::SymIntArrayRef b = args.product.b.sym_sizes();
  TORCH_CHECK(a.size() == 2, "grouped_gemm: expected a of shape [T, K] or [M, T], got ", a);
  TORCH_CHECK((b.size() == 2 || b.size() == 3) && expect_equal(a[1], b[b.size() - 2]),
              "grouped_gemm: expected b of shape [G, ", a[1], ", N] or [", a[1],
              ", N] for a of shape ", a, ", got ", b);
  if (!args.cuts_rows()) return {groups, a[0], b[1]};
  TORCH_CHECK(expect_equal(groups, b[0]),
              "grouped_gemm: expected offsets to have G + 1 = ", b[0] + 1,
              " entries for b of shape ", b, ", got ", groups + 1);
  return {a[0], b[2]};
}

template <class Alpha, class Beta>
ScaledArgs pack_public_grouped(const Tensor& a, const Tensor& b, const OptionalTensor& c,
                               const Alpha& alpha, const Beta& beta, const Tensor& offsets,
                               const OptionalTensor& bias, ActivationName activation,
                               OptionalDtype out_dtype, const OptionalTensor& a_scale,
                               const OptionalTensor& b_scale) {
  return {{a,
           b,
           {c, to_factor(alpha), to_factor(beta)},
           bias,
           out_dtype,
           std::nullopt,
           parse_activation(activation, GroupedGemmArgs::kCaller)},
          a_scale,
          b_scale,
          offsets};
}

template <class Alpha, class Beta>
using PublicGroupedGemm = PublicProduct<GroupedGemmArgs, pack_public_grouped<Alpha, Beta>>;

}  // namespace

ResultSpec GroupedGemmArgs::check(OptionalDtype dtype_of_out) const {
  check_operands(kCaller, first(), {"b", product.b});
  return check_beyond_operand_types(dtype_of_out);
}

ResultSpec GroupedGemmArgs::check_beyond_operand_types(OptionalDtype dtype_of_out) const {
  const c10::SymInt groups = check_offsets(kCaller, offsets, std::nullopt, first());
  ResultSpec result = product.check_epilogue(kCaller, grouped_shape(*this, groups), dtype_of_out);
  if (given(product.bias))
    check_bias(kCaller, {"bias", *product.bias}, {groups, result.shape.back()}, first());
  return result;
}

void GroupedGemmArgs::check_memory(const Tensor& out) const {
  product.check_memory(out, kCaller);
  check_no_overlap(kCaller, out, {"offsets", offsets});
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  const std::string arguments =
      "Tensor a, Tensor b, Tensor? c, Tensor? bias, Tensor? alpha_tensor, Tensor? beta_tensor, "
      "float alpha, float beta, ScalarType? out_dtype, str? activation, Tensor offsets";
  define_product<GroupedGemmArgs>(library, arguments);
  define_public_overloads<PublicGroupedGemm>(
      library, "grouped_gemm", "Tensor a, Tensor b, Tensor? c=None",
      "Tensor offsets, Tensor? bias=None, str? activation=None, ScalarType? out_dtype=None, "
      "Tensor? a_scale=None, Tensor? b_scale=None");

  // Autocast never acts on _grouped_gemm, which a compiled backward pass calls.
  const std::string outer = "_grouped_gemm_autocast";
  library.def(c10::str(outer, "(", arguments, ") -> Tensor").c_str(), {at::Tag::pt2_compliant_tag});
  implement_outer<GroupedGemmArgs, run_grouped_gemm_with_uncast>(library, outer);
}

}  // namespace torch_ext::ops
