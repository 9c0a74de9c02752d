// Adapters on CUDA: describes the tensors to the kernels.
#include "kernels/lora/lora.h"
#include "ops/products/adapters.h"
#include "ops/products/gemm_cuda.h"
#include "ops/products/thin_gradients.h"

namespace torch_ext::ops {
namespace {

MatrixView view_from(const Tensor& x, const c10::SymInt& row, const c10::SymInt& col) {
  MatrixView view = matrix_view(x);
  view.data = view.address({.row = row.expect_int(), .col = col.expect_int()});
  return view;
}

}  // namespace

void Adapters::pack_cuda() const {
  const auto size_of = [](const Tensor& x) { return Coord{.row = x.size(0), .col = x.size(1)}; };
  c10::SmallVector<lora::Packing, 2 * kMostAdapters> factors;
  for (size_t i = 0; i < each_.size(); ++i) {
    const Adapter& x = each_[i];
    if (!x) continue;
    factors.push_back({matrix_view(x.a),
                       view_from(a_, cols_[i], 0),
                       size_of(x.a),
                       {.row = (cols_[i + 1] - cols_[i]).expect_int(), .col = a_.size(1)}});
    factors.push_back({matrix_view(x.b),
                       view_from(b_, rows_[i], 0),
                       size_of(x.b),
                       {.row = x.b.size(0), .col = b_.size(1)},
                       cols_[i].expect_int(),
                       x.scale});
  }
  lora::pack({factors.data(), factors.size()}, CudaContext(a_));
}

void thin_gradients_cuda(const ThinGradients& args, const variable_list& results) {
  c10::SmallVector<lora::ThinLayer, kMostAdapters> layers;
  for (size_t i = 0; i < args.grads.size(); ++i) {
    const c10::SymInt& col = args.first_cols[i];
    check_dimensions(args.thin.size(0), args.grads[i].size(1), 1);
    layers.push_back(
        {.grad = matrix_view(args.grads[i]),
         .b = view_from(args.b, args.first_rows[i], col),
         .thin = view_from(args.thin, 0, col),
         .cols = args.grads[i].size(1),
         .rank = static_cast<int>(args.ranks[i].expect_int()),
         .scale = static_cast<float>(args.scales[i]),
         .thin_grad = args.wants_thin ? view_from(results.back(), 0, col) : MatrixView{},
         .b_grad = matrix_view(args.b_dtype ? results[i] : Tensor())});
  }
  CudaContext context = context_for_products(args.thin);
  lora::thin_gradients({layers.data(), layers.size()}, args.thin.size(0), context);
}

}  // namespace torch_ext::ops
