// A norm whose result only a product in FP8 reads.
#include <ATen/ops/empty.h>

#include "ops/quantize/quantize.h"

namespace torch_ext::ops {
namespace {

// It gives the values and the scales of both layouts, and any second result of the norm.
struct QuantizeNorm {
  static constexpr const char* kName = "_quantize_norm";
  Norm norm;
  Wanted wanted;

  static auto fields(auto& x) {
    return std::tuple_cat(Norm::fields(x.norm), std::tie(x.wanted.plain, x.wanted.transposed));
  }

  std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> run() const {
    const auto [shape, of_sum] = norm.check();
    const Tensor& input = norm.input;
    const c10::SymInt rows = c10::multiply_integers(shape.begin(), shape.end() - 1);
    Layouts out = empty_layouts(input.new_empty({0, 0}), rows, shape.back(), wanted);
    Tensor sum =
        norm.gives_pair() ? at::empty_symint(shape, input.options().dtype(of_sum)) : Tensor();
    bool is_done = input.is_meta() || input.numel() == 0;
    if constexpr (kHasCuda) {
      is_done = is_done || (input.is_cuda() && quantize_norm_cuda(norm, sum, out));
    }
    if (!is_done) {
      out = {};
      sum.reset();
      const variable_list outputs = norm.run();
      out = quantize(as_rows(outputs[0]), wanted);
      if (norm.gives_pair()) sum = outputs[1];
    }
    return {out.plain.values, out.plain.scales, out.transposed.values, out.transposed.scales, sum};
  }
};

}  // namespace

QuantizedNorm quantize_norm(const Norm& norm, const Wanted& wanted) {
  const auto [shape, of_sum] = norm.check();
  QuantizedNorm found;
  {
    const KernelGuard guard;
    const auto [values, scales, transposed_values, transposed_scales, sum] =
        call(QuantizeNorm{norm.without_needless_copy(), wanted});
    found.layouts = {{values, scales, wanted.plain},
                     {transposed_values, transposed_scales, wanted.transposed}};
    found.outputs = {
        without_values(shape, norm.input.options().dtype(norm.dtype.value_or(of_sum)))};
    if (norm.gives_pair()) found.outputs.push_back(sum.defined() ? sum : norm.input);
  }
  if (tracks_gradient(norm)) {
    Norm recorded = norm;
    recorded.made = &found.outputs;
    found.outputs = recorded.differentiate(recorded);
  }
  return found;
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  define_step<QuantizeNorm>(library,
                            c10::str("(", Norm::kSchema, ", int plain=1, int transposed=0) -> ",
                                     "(Tensor, Tensor, Tensor, Tensor, Tensor)"));
}

}  // namespace torch_ext::ops
