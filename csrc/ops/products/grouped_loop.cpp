// grouped_gemm as one gemm for each group: the CPU's way, and the last one on a GPU.
#include "ops/products/grouped_operator.h"
#include "ops/reduce/checks.h"

namespace torch_ext::ops {
namespace {

// Fills one part of the result. part(x) cuts that from a tensor of the result's shape.
template <class Part>
void multiply_part(const GemmArgs& whole, const Tensor& out, Part part, const Tensor& a,
                   const Tensor& b, const OptionalTensor& bias) {
  GemmArgs args{.a = a,
                .b = b,
                .scaling = whole.scaling,
                .bias = bias,
                .out_dtype = out.scalar_type(),
                .activation = whole.activation};
  if (given(args.scaling.c)) args.scaling.c = part(args.scaling.c->expand(out.sizes()));
  if (!whole.pre_activation.defined()) {
    run_gemm_into(args, part(out));
    return;
  }
  const auto [result, pre_activation] = run_with_pre_activation(args);
  part(out).copy_(result);
  part(whole.pre_activation).copy_(pre_activation);
}

OptionalTensor bias_of(const GemmArgs& whole, int64_t group) {
  return given(whole.bias) ? OptionalTensor(whole.bias->select(0, group)) : std::nullopt;
}

void loop_over_rows(const GemmArgs& whole, at::IntArrayRef offsets, const Tensor& out) {
  const auto multiply_rows = [&](int64_t begin, int64_t end, const Tensor& a, const Tensor& b,
                                 const OptionalTensor& bias) {
    const auto rows = [&](const Tensor& x) { return x.slice(0, begin, end); };
    if (begin < end) multiply_part(whole, out, rows, rows(a), b, bias);
  };
  for (int64_t group = 0; group + 1 < std::ssize(offsets); ++group) {
    multiply_rows(offsets[group], offsets[group + 1], whole.a, whole.b.select(0, group),
                  bias_of(whole, group));
  }
  // With a K of 0, only the epilogue is left.
  const Tensor no_a = whole.a.slice(1, 0, 0);
  const Tensor no_b = whole.b.new_empty({0, out.size(1)});
  multiply_rows(0, offsets.front(), no_a, no_b, std::nullopt);
  multiply_rows(offsets.back(), out.size(0), no_a, no_b, std::nullopt);
}

void loop_over_sums(const GemmArgs& whole, at::IntArrayRef offsets, const Tensor& out) {
  for (int64_t group = 0; group < out.size(0); ++group) {
    const int64_t begin = offsets[group];
    const int64_t end = offsets[group + 1];
    const auto matrix = [&](const Tensor& x) { return x.select(0, group); };
    multiply_part(whole, out, matrix, whole.a.slice(1, begin, end), whole.b.slice(0, begin, end),
                  begin < end ? bias_of(whole, group) : std::nullopt);
  }
}

}  // namespace

void grouped_gemm_by_loop(const GroupedGemmArgs& args, const Tensor& out) {
  const at::AutoDispatchBelowADInplaceOrView below;
  const Tensor host = args.offsets.to(at::kCPU, at::kLong).contiguous();
  validate_offsets(GroupedGemmArgs::kCaller, host, std::nullopt,
                   args.product.a.size(args.cuts_rows() ? 0 : 1));
  const at::IntArrayRef offsets(host.const_data_ptr<int64_t>(), host.numel());
  (args.cuts_rows() ? loop_over_rows : loop_over_sums)(args.product, offsets, out);
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  implement_product<GroupedGemmArgs, grouped_gemm_by_loop>(library, c10::DispatchKey::CPU);
}

}  // namespace torch_ext::ops
