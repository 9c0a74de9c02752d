// An MLP in FP8 with the norm before it, which quantises its own result. Only the graphs that
// convert runs call it, and nothing stores those.
#include "ops/mlp/mlp.h"

namespace torch_ext::ops {
namespace {

// It gives the MLP's result, and then the norm's second result, if it has one.
struct NormedMlp {
  static constexpr const char* kName = "_normed_mlp";
  // Its input is the norm's.
  Mlp layers;
  Norm norm;
  // The norm's second result is the MLP's residual.
  bool adds_second = false;

  static auto fields(auto& x) {
    auto& norm = x.norm;
    return std::tuple_cat(Mlp::fields(x.layers),
                          std::tie(norm.weight, norm.bias, norm.residual, norm.options.eps,
                                   norm.options.offset, norm.options.centers, norm.second.skips,
                                   norm.second.copies, norm.dtype, x.adds_second));
  }
};

template <bool kAutocasts>
variable_list normed_mlp(NormedMlp args) {
  Mlp& mlp = args.layers;
  Norm& norm = args.norm;
  norm.input = mlp.input;
  TORCH_CHECK(mlp.precision == Precision::Fp8, NormedMlp::kName,
              ": expected precision='fp8', got None");
  TORCH_CHECK(!args.adds_second || (norm.gives_pair() && !given(mlp.residual)), NormedMlp::kName,
              ": expected a second result and no residual beside adds_second");
  const c10::impl::ExcludeDispatchKeyGuard once(c10::autocast_dispatch_keyset);
  const bool by_formula = has_tangent(args);
  auto [outputs, layouts] =
      by_formula ? QuantizedNorm{norm.call_without_needless_copy()}
                 : quantize_norm(
                       norm, {Grain::Row, only_if(tracks_gradient(args), kTransposedInputGrain)});
  mlp.input = outputs[0];
  if (args.adds_second) mlp.residual = outputs[1];
  const Mlp to = kAutocasts ? mlp.autocast() : mlp;
  mlp.quantized_input = &layouts;
  outputs[0] = by_formula             ? run_by_formula(mlp)
               : tracks_gradient(mlp) ? run_tracked(mlp, to)
                                      : run_guarded(mlp);
  return outputs;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  using enum c10::DispatchKey;
  library.def(
      c10::str("_normed_mlp(", Mlp::kPositional, ", *, ", Mlp::keywords(),
               ", Tensor? norm_weight=None, Tensor? norm_bias=None, Tensor? addend=None, "
               "float eps=0., float offset=0., bool centers=False, bool skips=False, "
               "bool copies=False, ScalarType? dtype=None, bool adds_second=False) -> Tensor[]")
          .c_str());
  implement_packed<NormedMlp, normed_mlp<false>>(library, CompositeImplicitAutograd);
  implement_packed<NormedMlp, normed_mlp<true>>(library, AutocastCUDA);
  implement_packed<NormedMlp, normed_mlp<true>>(library, AutocastCPU);
}

}  // namespace torch_ext::ops
