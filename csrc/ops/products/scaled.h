// gemm and grouped_gemm of FP8 operands, which share the private operator _scaled_gemm.
#pragma once

#include "ops/common/steps.h"
#include "ops/products/grouped_operator.h"
#include "ops/quantize/quantize.h"

namespace torch_ext::ops {

struct ScaledArgs {
  static constexpr const char *kName = "_scaled_gemm", *kCaller = "gemm";
  GemmArgs product;
  // An absent one counts as 1.
  OptionalTensor a_scale, b_scale;
  // Of a grouped product.
  OptionalTensor offsets;
  // The caller vouches that the offsets are multiples of kScaleBlock.
  bool on_blocks = false;

  static auto fields(auto& x) {
    return std::tuple_cat(GemmArgs::fields(x.product),
                          std::tie(x.a_scale, x.b_scale, x.offsets, x.on_blocks));
  }
  static auto& gemm_of(auto& x) { return x.product; }

  bool means_fp8() const {
    return given(a_scale) || given(b_scale) || is_fp8(product.a.scalar_type()) ||
           is_fp8(product.b.scalar_type());
  }
  GroupedGemmArgs grouped() const { return {product, offsets.value_or(Tensor())}; }
  Named first() const { return product.first(); }
  ResultSpec check(OptionalDtype dtype_of_out = {}) const;
  void check_memory(const Tensor& out) const;
};

// The same for a weight's gradient, whose caller vouches for b_shares. It has no autograd.
struct SharedScalesProduct : ScaledArgs {
  static constexpr const char* kName = "_shared_scales_gemm";

  Tensor run() const;
};

// Through the dispatcher.
inline Tensor run_scaled_gemm(const ScaledArgs& args) {
  return args.product.b_shares ? call(SharedScalesProduct{args}) : call(args);
}

// The arguments of a @ b.T, with the epilogue of `product`. The rows of `a` take the shape of the
// leading dimensions of `like`, if that is defined. `offsets` are multiples of a block.
ScaledArgs product_of(const Quantized& a, const Quantized& b, GemmArgs product,
                      const Tensor& offsets = {}, const Tensor& like = {});

// The scales of checked arguments, each of its operand's rank.
std::pair<Tensor, Tensor> full_rank_scales(const ScaledArgs& args);

// A backend for any device: the fp32 product of the dequantised operands.
void emulate_scaled_gemm(const ScaledArgs& args, const Tensor& out);

void scaled_gemm_cuda(const ScaledArgs& args, const Tensor& out);

// linear with precision="fp8", of an input [..., M, K] and a transposed weight. With autograd.
Tensor fp8_product(const GemmArgs& args, const Uncast& uncast);

// The running node's first input, from its transposed copy.
Tensor restored_input(const Quantized& transposed, const SavedInputs& inputs, at::ScalarType dtype);

// The kernels of a public overload of gemm or grouped_gemm, whose arguments kPack takes.
template <class Op, auto kPack>
struct PublicProduct;

template <class Op, class... Public, ScaledArgs (*kPack)(Public...)>
struct PublicProduct<Op, kPack> {
  static Tensor call(Public... arguments) {
    static const auto op = ScaledOperator<Op>::template handle<Tensor>("_autocast");
    const ScaledArgs args = kPack(arguments...);
    if (args.means_fp8()) return run_scaled_gemm(args);
    return ops::call(unscaled(args), op);
  }

  static Tensor& call_out(Public... arguments, Tensor& out) {
    const ScaledArgs args = kPack(arguments...);
    args.means_fp8() ? call_flat(args, ScaledOperator<ScaledArgs>::call_public_out, out)
                     : call_flat(unscaled(args), ScaledOperator<Op>::call_public_out, out);
    return out;
  }

 private:
  static decltype(auto) unscaled(const ScaledArgs& args) {
    if constexpr (std::is_same_v<Op, GemmArgs>) {
      return (args.product);
    } else {
      return args.grouped();
    }
  }
};

}  // namespace torch_ext::ops
