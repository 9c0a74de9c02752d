#include "ops/products/thin_gradients.h"

#include "ops/common/layer_checks.h"
#include "ops/common/steps.h"
#include "ops/products/adapters.h"
#include "ops/reduce/layout.h"

namespace torch_ext::ops {

// Makes sure that the kernels stay within what a caller passed.
void ThinGradients::check() const {
  const size_t count = grads.size();
  TORCH_CHECK(count > 0 && count <= kMostAdapters && first_rows.size() == count &&
                  first_cols.size() == count && ranks.size() == count && scales.size() == count &&
                  (b_dtype || wants_thin),
              kName, ": expected one to three gradients with their numbers, and a wanted result");
  check_operands(kName, {"thin", thin}, {"b", b});
  check_layer(kName, thin, {"b", b});
  if (b_dtype) check_operand_or_float(kName, "b_dtype", *b_dtype, thin);
  for (size_t i = 0; i < count; ++i) {
    check_operands(kName, {"thin", thin}, {"grad", grads[i]});
    check_shape(kName, {"grad", grads[i]}, {thin.sym_size(0), grads[i].sym_size(-1)});
    if (thin.is_meta()) continue;
    TORCH_CHECK(thin.dim() == 2 && first_rows[i] >= 0 && first_cols[i] >= 0 && ranks[i] >= 0 &&
                    first_cols[i] % kRankStep == 0 && b.size(1) % kRankStep == 0 &&
                    first_rows[i] + grads[i].size(1) <= b.size(0) &&
                    first_cols[i] + ranks[i] <= b.size(1),
                kName, ": expected each adapter within b, got b of shape ", b.sizes());
  }
}

// No stride or address decides, as none may change the bits.
bool ThinGradients::takes_one_pass() const {
  const auto has_vectors = [](const Tensor& x) {
    return x.numel() > 0 && x.size(1) * x.element_size() % kVectorBytes == 0;
  };
  const auto is_small = [](const c10::SymInt& rank) {
    return rank > 0 && rank <= lora::kMostRankInOnePass;
  };
  return thin.element_size() == 2 && can(thin.device(), Ability::Run) &&
         std::ranges::all_of(grads, has_vectors) && std::ranges::all_of(ranks, is_small);
}

variable_list ThinGradients::by_products() const {
  variable_list results, weights;
  for (size_t i = 0; i < grads.size(); ++i) {
    weights.push_back(b.narrow_symint(0, first_rows[i], grads[i].size(1)));
    if (!b_dtype) continue;
    results.push_back(run_gemm({.a = grads[i].t(),
                                .b = thin.narrow_symint(1, first_cols[i], ranks[i]),
                                .scaling = {.alpha = {std::nullopt, scales[i]}},
                                .out_dtype = b_dtype}));
  }
  if (wants_thin) results.push_back(sum_of_layers(grads.vec(), weights, thin.scalar_type()));
  return results;
}

variable_list ThinGradients::run() const {
  check();
  if (!thin.is_meta() && !takes_one_pass()) return by_products();
  variable_list results;
  for (size_t i = 0; b_dtype && i < grads.size(); ++i) {
    results.push_back(
        at::empty_symint({grads[i].sym_size(1), ranks[i]}, thin.options().dtype(b_dtype)));
  }
  if (wants_thin) results.push_back(at::empty_symint(thin.sym_sizes(), thin.options()));
  if constexpr (kHasCuda) {
    if (thin.is_meta()) return results;
    variable_list aligned;
    int64_t cols = 0;
    for (size_t i = 0; i < grads.size(); ++i) {
      aligned.push_back(with_aligned_rows(grads[i]));
      cols += round_up(ranks[i].expect_int(), kRankStep);
    }
    // An adapter whose layer's result was not used.
    if (wants_thin && cols < thin.size(1)) results.back().zero_();
    ThinGradients args = *this;
    args.grads = aligned;
    args.b = on_vector_boundary(b.contiguous(), b.size(1));
    args.thin = on_vector_boundary(thin.contiguous(), thin.size(1));
    thin_gradients_cuda(args, results);
  }
  return results;
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  define_step<ThinGradients>(
      library,
      "(Tensor[] grads, Tensor b, Tensor thin, SymInt[] first_rows, SymInt[] first_cols, "
      "SymInt[] ranks, float[] scales, ScalarType? b_dtype, bool wants_thin) -> Tensor[]");
}

}  // namespace torch_ext::ops
