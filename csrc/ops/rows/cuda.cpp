// The norms, rotary and the pass over heads on CUDA: describes the tensors to the kernels.
#include <numeric>

#include "kernels/rows/norm.h"
#include "kernels/rows/rotary.h"
#include "ops/common/matrix_cuda.h"
#include "ops/rows/heads.h"
#include "ops/rows/norm.h"
#include "ops/rows/rotary.h"

namespace torch_ext::ops {
namespace {

// Tensors as matrices. It keeps the copies of those whose rows do not merge, or could be aligned
// and are not: then no address or stride decides which kernel adds up a row.
class Matrices {
 public:
  MatrixView operator()(const Tensor& tensor) {
    if (!tensor.defined()) return {};
    const Tensor& rows = kept_.emplace_back(as_rows(tensor));
    const int64_t cols = rows.size(1);
    const MatrixView view = matrix_view(rows);
    if (view.has_aligned_rows(cols) || cols * rows.element_size() % kVectorBytes != 0) return view;
    return matrix_view(kept_.emplace_back(rows.clone(at::MemoryFormat::Contiguous)));
  }

 private:
  c10::SmallVector<Tensor, 8> kept_;
};

rows::Norm describe_norm(const Tensor& input, const Tensor& weight, const NormOptions& options,
                         Matrices& matrix) {
  const int64_t cols = input.size(-1);
  return {input.numel() / cols, cols,           matrix(input),  matrix_view(weight),
          options.eps,          options.offset, options.centers};
}

}  // namespace

void norm_cuda(const Norm& args, const variable_list& outputs) {
  const CudaContext context(args.input);
  Matrices matrix;
  rows::norm_forward({describe_norm(args.input, args.weight, args.options, matrix),
                      matrix_view(args.bias), matrix(args.residual), matrix(outputs[0]),
                      outputs.size() > 1 ? matrix(outputs[1]) : MatrixView()},
                     context);
}

void norm_backward_cuda(const NormBackward& args, const variable_list& grads) {
  CudaContext context(args.input);
  Matrices matrix;
  rows::norm_backward({describe_norm(args.input, args.weight, args.options, matrix),
                       matrix(args.grad), matrix(args.sum_grad), matrix(grads[0]), matrix(grads[3]),
                       matrix_view(grads[1]), matrix_view(grads[2])},
                      context);
}

void rotary_cuda(const Rotary& args, const Tensor& result) {
  const std::array tensors{&args.input, &args.cos, &args.sin, &result};
  const auto strides_along = [&](int64_t dim) {
    JointLayout<4>::Strides strides;
    std::ranges::transform(tensors, strides.begin(),
                           [&](const Tensor* x) { return broadcast_stride(*x, dim); });
    return strides;
  };
  // In the order of the result's memory.
  c10::DimVector dims(result.dim() - 1);
  std::iota(dims.begin(), dims.end(), -result.dim());
  std::ranges::stable_sort(dims, std::greater(), [&](int64_t dim) { return result.stride(dim); });
  JointLayout<4> layout;
  for (const int64_t dim : dims) layout.push(result.size(dim), strides_along(dim));
  const auto row = layout.pop();
  CudaContext context(result);
  layout.for_each_batch(tensors, row, {result.size(-1), strides_along(-1)},
                        [&](const Coord& size, const auto& views) {
                          const std::array parts{rows::RotatedPart{
                              size, args.cos.size(-1), views[0], views[1], views[2], views[3]}};
                          rows::rotary({parts, args.interleaved, args.transposed}, context);
                        });
}

void heads_cuda(const HeadsPass& pass) {
  // A token's heads are neighbours.
  const auto view = [](const Tensor& x) {
    MatrixView found = matrix_view(x);
    found.stride = {broadcast_stride(x, -4), found.stride.row, broadcast_stride(x, -3),
                    found.stride.col};
    return found;
  };
  const Heads& heads = pass.heads;
  c10::SmallVector<rows::RotatedPart, rows::kMaxRotatedParts> parts;
  for (size_t i = 0; i < pass.inputs.size(); ++i) {
    const Tensor& x = pass.inputs[i];
    rows::RotatedPart& part =
        parts.emplace_back(rows::RotatedPart{.size = {x.size(0), x.size(2), x.size(1), x.size(3)},
                                             .input = view(x),
                                             .result = view(pass.results[i])});
    if (i >= Heads::kChanged) continue;
    part.rotated = heads.cos.defined() ? heads.cos.size(-1) : 0;
    part.cos = view(heads.cos);
    part.sin = view(heads.sin);
    part.weight = view(heads.weights.at(i));
    if (pass.is_backward) part.norm_input = view(pass.norm_inputs[i]);
  }
  CudaContext context(pass.results[0]);
  const Tensor& sums = pass.weight_grads;
  rows::rotary({parts, heads.interleaved, pass.is_backward, heads.eps, heads.offset,
                matrix_view(sums.defined() ? sums.view(-1) : sums)},
               context);
}

}  // namespace torch_ext::ops
