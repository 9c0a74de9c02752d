// Schemas and checks of splitk_reduce.
#include "ops/splitk/operator.h"

#include "ops/common/overlap.h"

namespace torch_ext::ops {
namespace {

template <class Alpha, class Beta>
struct PublicSplitK {
  static Tensor call(const Tensor& partials, const OptionalTensor& c, const Alpha& alpha,
                     const Beta& beta, int64_t dim, std::optional<at::ScalarType> out_dtype) {
    return run_splitk_reduce({partials, {c, to_factor(alpha), to_factor(beta)}, dim, out_dtype});
  }

  static Tensor& call_out(const Tensor& partials, const OptionalTensor& c, const Alpha& alpha,
                          const Beta& beta, int64_t dim, std::optional<at::ScalarType> out_dtype,
                          Tensor& out) {
    const SplitKArgs args{partials, {c, to_factor(alpha), to_factor(beta)}, dim, out_dtype};
    call_flat(args, SplitKOperator::call_public_out, out);
    return out;
  }
};

}  // namespace

ResultSpec SplitKArgs::check(OptionalDtype dtype_of_out) const {
  check_floating(kCaller, "partials", partials.scalar_type());
  ResultSpec result{c10::SymDimVector(partials.sym_sizes()),
                    out_dtype.value_or(dtype_of_out.value_or(partials.scalar_type()))};
  result.shape.erase(result.shape.begin() + check_dim(kCaller, dim, first()));
  check_floating(kCaller, out_dtype ? "out_dtype" : "out", result.dtype);
  check_scaling(kCaller, scaling, result.shape, first());
  return result;
}

void SplitKArgs::check_memory(const Tensor& out) const {
  check_scaling_memory(kCaller, scaling, out);
  check_no_overlap(kCaller, out, first());
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  SplitKOperator::define(library,
                         "Tensor partials, Tensor? c, Tensor? alpha_tensor, Tensor? beta_tensor, "
                         "float alpha, float beta, int dim, ScalarType? out_dtype");
  define_public_overloads<PublicSplitK>(library, "splitk_reduce", "Tensor partials, Tensor? c=None",
                                        "int dim=0, ScalarType? out_dtype=None");
}

}  // namespace torch_ext::ops
