// Serves ATen's products on CUDA from our kernel. Whatever that does not take, a malformed call
// included, goes to PyTorch's own.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/_addmm_activation_cuda_dispatch.h>
#include <ATen/ops/addmm_cuda_dispatch.h>
#include <ATen/ops/baddbmm_cuda_dispatch.h>
#include <ATen/ops/bmm_cuda_dispatch.h>
#include <ATen/ops/mm_cuda_dispatch.h>

#include <mutex>

#include "kernels/gemm/problem.h"
#include "ops/common/device.h"
#include "ops/common/overlap.h"
#include "ops/products/gemm_operator.h"

namespace torch_ext::ops {
namespace {

using at::Scalar;

// From 2.13 on, PyTorch has no named tensors.
bool has_names(const auto& tensor) {
  if constexpr (requires { tensor.has_names(); }) return tensor.has_names();
  return false;
}

// One of ATen's calls, on matrices (rank 2) or on batches of them (rank 3).
struct AtenProduct {
  int64_t rank;
  const Tensor& a;
  const Tensor& b;
  const Tensor* addend = nullptr;
  Scalar beta = 1;
  Scalar alpha = 1;
  Activation activation = Activation::None;

  bool is_served() const {
    if (a.dim() != rank || b.dim() != rank || !a.is_cuda() || !is_like_a(b) ||
        !is_floating(a.scalar_type()) || has_names(a) || a.numel() == 0 || b.numel() == 0 ||
        a.size(-1) != b.size(-2) || (rank == 3 && a.size(0) != b.size(0)) ||
        std::max(a.numel() / a.size(-1), std::max(b.size(-2), b.size(-1))) > gemm::kMaxDimension) {
      return false;
    }
    if (addend != nullptr &&
        !(is_like_a(*addend) && at::is_expandable_to(addend->sizes(), shape())))
      return false;
    return !alpha.isComplex() && !beta.isComplex() && alpha.toDouble() != 0 &&
           can(a.device(), Ability::Multiply, a.scalar_type());
  }

  // As in PyTorch, an empty `out` takes the result's shape.
  bool is_served_into(const Tensor& out) const {
    if (!is_served() || !is_like_a(out) || overlaps(out, a) || overlaps(out, b)) return false;
    if (out.numel() == 0 && &out != addend) out.resize_(shape());
    return out.sizes().equals(shape()) && !overlaps_itself(out) &&
           (addend == nullptr || !overlaps(out, *addend) ||
            (is_same_view(out, *addend) && addend->dim() == rank));
  }

  GemmArgs args() const {
    GemmArgs args{.a = a,
                  .b = b,
                  .scaling = {.alpha = to_factor(alpha), .beta = to_factor(beta)},
                  .activation = activation};
    if (addend == nullptr) return args;
    const bool is_bias = args.scaling.beta.is_number(1) && addend->sizes().equals({b.size(-1)});
    (is_bias ? args.bias : args.scaling.c) = *addend;
    return args;
  }

  template <class Stock>
  Tensor run(Stock stock) const {
    if (!is_served()) return stock();
    const at::AutoDispatchBelowADInplaceOrView below;
    return run_gemm(args());
  }

  template <class Stock>
  Tensor& run_into(Tensor& out, Stock stock) const {
    const at::AutoDispatchBelowADInplaceOrView below;
    if (is_served_into(out)) {
      run_gemm_into(args(), out);
    } else {
      stock();
    }
    return out;
  }

  bool is_like_a(const Tensor& other) const {
    return other.device() == a.device() && other.scalar_type() == a.scalar_type() &&
           !has_names(other);
  }

  c10::DimVector shape() const {
    c10::DimVector shape(a.sizes());
    shape.back() = b.size(-1);
    return shape;
  }
};

template <int64_t kRank, auto kStock>
Tensor multiply(const Tensor& a, const Tensor& b) {
  return AtenProduct{kRank, a, b}.run([&] { return kStock(a, b); });
}

template <int64_t kRank, auto kStock>
Tensor& multiply_out(const Tensor& a, const Tensor& b, Tensor& out) {
  return AtenProduct{kRank, a, b}.run_into(out, [&] { kStock(a, b, out); });
}

template <int64_t kRank, auto kStock>
Tensor add_product(const Tensor& self, const Tensor& a, const Tensor& b, const Scalar& beta,
                   const Scalar& alpha) {
  return AtenProduct{kRank, a, b, &self, beta, alpha}.run(
      [&] { return kStock(self, a, b, beta, alpha); });
}

template <int64_t kRank, auto kStock>
Tensor& add_product_out(const Tensor& self, const Tensor& a, const Tensor& b, const Scalar& beta,
                        const Scalar& alpha, Tensor& out) {
  return AtenProduct{kRank, a, b, &self, beta, alpha}.run_into(
      out, [&] { kStock(self, a, b, beta, alpha, out); });
}

template <int64_t kRank, auto kStock>
Tensor& add_product_in_place(Tensor& self, const Tensor& a, const Tensor& b, const Scalar& beta,
                             const Scalar& alpha) {
  return AtenProduct{kRank, a, b, &self, beta, alpha}.run_into(
      self, [&] { kStock(self, a, b, beta, alpha); });
}

// nn.TransformerEncoderLayer's inference path. On CUDA its GELU is the tanh form.
Tensor add_product_and_activate(const Tensor& self, const Tensor& a, const Tensor& b,
                                const Scalar& beta, const Scalar& alpha, bool use_gelu) {
  const Activation activation = use_gelu ? Activation::GeluTanh : Activation::Relu;
  return AtenProduct{2, a, b, &self, beta, alpha, activation}.run(
      [&] { return at::cuda::_addmm_activation(self, a, b, beta, alpha, use_gelu); });
}

// Each of these names also has an overload with an out_dtype.
using Multiply = Tensor (*)(const Tensor&, const Tensor&);
using MultiplyOut = Tensor& (*)(const Tensor&, const Tensor&, Tensor&);
using Add = Tensor (*)(const Tensor&, const Tensor&, const Tensor&, const Scalar&, const Scalar&);
using AddOut = Tensor& (*)(const Tensor&, const Tensor&, const Tensor&, const Scalar&,
                           const Scalar&, Tensor&);

template <int64_t kRank, Multiply kMultiply, MultiplyOut kMultiplyOut, Add kAdd, AddOut kAddOut,
          auto kAddInPlace>
void implement(torch::Library& library, const std::string& multiplies, const std::string& adds) {
  library.impl(multiplies.c_str(), TORCH_FN((multiply<kRank, kMultiply>)));
  library.impl((multiplies + ".out").c_str(), TORCH_FN((multiply_out<kRank, kMultiplyOut>)));
  library.impl(adds.c_str(), TORCH_FN((add_product<kRank, kAdd>)));
  library.impl((adds + ".out").c_str(), TORCH_FN((add_product_out<kRank, kAddOut>)));
  library.impl((adds + "_").c_str(), TORCH_FN((add_product_in_place<kRank, kAddInPlace>)));
}

// The dispatcher warns of a replaced kernel, which here is the point.
struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

void override_matmul(bool enabled) {
  static std::mutex mutex;
  static std::optional<torch::Library> library;
  const std::scoped_lock lock(mutex);
  if (enabled == library.has_value()) return;
  if (!enabled) return library.reset();

  IgnoreWarnings ignore;
  const c10::WarningUtils::WarningHandlerGuard quiet(&ignore);
  library.emplace(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  namespace stock = at::cuda;
  implement<2, stock::mm, stock::mm_outf, stock::addmm, stock::addmm_outf, stock::addmm_>(
      *library, "mm", "addmm");
  implement<3, stock::bmm, stock::bmm_outf, stock::baddbmm, stock::baddbmm_outf, stock::baddbmm_>(
      *library, "bmm", "baddbmm");
  library->impl("_addmm_activation", TORCH_FN(add_product_and_activate));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  library.def("_override_matmul(bool enabled) -> ()", TORCH_FN(override_matmul));
}

}  // namespace torch_ext::ops
