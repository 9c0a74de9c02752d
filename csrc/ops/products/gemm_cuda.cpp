// gemm on CUDA: describes the tensors to the kernels.
#include "ops/products/gemm_cuda.h"

#include "kernels/gemm/epilogue_backward.h"
#include "kernels/gemm/segments.h"
#include "ops/common/steps.h"
#include "ops/products/epilogue_backward.h"
#include "ops/products/gemm_operator.h"
#include "ops/products/planning.h"

namespace torch_ext::ops {
namespace {

using gemm::Path;

gemm::Options options_of(const GemmArgs& args) {
  return {args.split_k ? std::optional(static_cast<int>(*args.split_k)) : std::nullopt,
          forced_route(), forced_light_plan(), args.product.defined()};
}

// Calls visit(problem, context): once, unless more than two batch dimensions remain after merging.
template <class Visit>
void for_each_problem(const GemmArgs& args, const Tensor& out, Visit visit) {
  enum : uint8_t { kA, kB, kC, kBias, kOut, kPreActivation, kAScale, kBScale, kTensors };
  const Tensor& a = args.a;
  const Tensor& b = args.b;
  const Tensor c = source_to_read(args.scaling);
  const Tensor bias = args.bias.value_or(Tensor());
  const Tensor& second = args.product.defined() ? args.product : args.pre_activation;
  const auto stride = broadcast_stride;

  // b does not vary along M, so M merges with any batch dimensions that b is broadcast over.
  JointLayout<kTensors> layout;
  for (int64_t d = -out.dim(); d < -1; ++d) {
    layout.push(out.size(d),
                {stride(a, d), d < -2 ? stride(b, d) : 0, stride(c, d), 0, stride(out, d),
                 stride(second, d), stride(args.a_scale, d), d < -2 ? stride(args.b_scale, d) : 0});
  }
  using Dim = typename JointLayout<kTensors>::Dim;
  const Dim innermost = layout.innermost();
  // A few rows leave a tile empty, so a much longer batch dimension may take their place. Scales go
  // by a row's place, and a batch invariant product must not depend on the sizes.
  const bool may_reorder = innermost.size < 4 * int64_t{gemm::kMmaRows} &&
                           !args.a_scale.defined() && !args.split_k && stride(a, -1) == 1 &&
                           stride(out, -1) == 1;
  const Dim row = layout.pop_longest([&](const Dim& x, bool is_innermost) {
    return x.strides[kB] == 0 && x.strides[kBScale] == 0 &&
           (is_innermost ||
            (may_reorder && x.size >= 2 * innermost.size && x.strides[kA] >= a.size(-1)));
  });
  const Dim col{
      out.size(-1),
      {0, stride(b, -1), stride(c, -1), stride(bias, -1), stride(out, -1), stride(second, -1)}};
  const int64_t k = a.size(-1);
  check_dimensions(row.size, col.size, k);

  const Scale alpha = to_scale(args.scaling.alpha);
  const Scale beta = to_scale(args.scaling.beta);
  const bool allow_tf32 = allows_tf32(a.scalar_type());
  const std::array tensors{&a, &b, &c, &bias, &out, &second, &args.a_scale, &args.b_scale};
  layout.for_each_batch(tensors, row, col, [&](const Coord& size, auto views) {
    CudaContext context = context_for_products(out);
    views[kB] = views[kB].transposed();
    views[kA].stride.col = stride(a, -1);
    views[kB].stride.col = stride(b, -2);
    gemm::Problem problem{
        size,
        {views[kA], size, size.row, k},
        {views[kB], size, size.col, k},
        {views[kOut], views[kC], views[kBias], alpha, beta, args.activation, views[kPreActivation]},
        allow_tf32};
    add_scales(problem, args, views[kAScale], views[kBScale]);
    visit(problem, context);
  });
}

gemm::Operand matrix_operand(const Tensor& x) {
  return {matrix_view(x), Coord{1, 1}, x.size(0), x.size(1)};
}

// The path, whether an operand is packed, and the plan's fields.
std::vector<int64_t> explain(const Tensor& a, const Tensor& b, const OptionalTensor& c,
                             std::optional<at::ScalarType> out_dtype,
                             std::optional<int64_t> split_k, ActivationName activation,
                             const OptionalTensor& out) {
  const GemmArgs args{.a = a,
                      .b = b,
                      .scaling = {.c = c},
                      .out_dtype = out_dtype,
                      .split_k = split_k,
                      .activation = parse_activation(activation)};
  const ResultSpec spec = args.check(given(out) ? std::optional(out->scalar_type()) : std::nullopt);
  const Tensor result =
      given(out) ? *out : at::empty_symint(spec.shape, a.options().dtype(spec.dtype));
  check_out(GemmArgs::kCaller, result, spec, args.first());
  std::vector<int64_t> fields{static_cast<int64_t>(Path::EpilogueOnly), 0};
  if (result.numel() == 0) return fields;
  for_each_problem(args, result, [&](gemm::Problem problem, const Context& context) {
    const gemm::Route route = gemm::choose_route(problem, options_of(args), context);
    const bool is_light = route.path == Path::Direct || route.path == Path::Stream;
    fields = is_light ? to_fields(route.light_plan) : to_fields(route.plan);
    fields.insert(fields.begin(), {static_cast<int64_t>(route.path), route.packs ? 1 : 0});
  });
  return fields;
}

}  // namespace

void gemm_cuda(const GemmArgs& args, const Tensor& out) { limited_gemm_cuda(args, out, {}); }

void limited_gemm_cuda(const GemmArgs& args, const Tensor& out, const gemm::Limit& limit) {
  for_each_problem(args, out, [&](gemm::Problem& problem, Context& context) {
    problem.a.limit = limit;
    gemm::run(problem, options_of(args), context);
  });
}

void epilogue_backward_cuda(const EpilogueBackwardArgs& args, const EpilogueGradients& out) {
  const at::IntArrayRef shape = args.grad.sizes();
  const int64_t cols = shape.back();
  // Keeps the copy of an input whose rows do not merge. Those of the outputs always do.
  c10::SmallVector<Tensor, 3> copies;
  const auto matrix = [&](const Tensor& tensor) -> MatrixView {
    if (!tensor.defined()) return {};
    JointLayout<1> layout;
    for (int64_t d = -std::ssize(shape); d < -1; ++d) {
      layout.push(shape.end()[d], {broadcast_stride(tensor, d)});
    }
    const int64_t row_stride = layout.pop().strides[0];
    const bool merges = layout.innermost().size == 1;
    const Tensor& stored = merges ? tensor : copies.emplace_back(tensor.expand(shape).contiguous());
    return {const_cast<void*>(stored.const_data_ptr()),
            to_dtype(stored.scalar_type()),
            {.row = merges ? row_stride : cols, .col = broadcast_stride(stored, -1)}};
  };
  CudaContext context(args.grad);
  gemm::epilogue_backward({.rows = args.grad.numel() / cols,
                           .cols = cols,
                           .grad = matrix(args.grad),
                           .pre_activation = matrix(args.pre_activation.value_or(Tensor())),
                           .activation = args.activation,
                           .c = matrix(args.c.value_or(Tensor())),
                           .product_grad = matrix(out.product),
                           .c_grad = {.out = matrix(out.c), .alpha = to_scale(args.beta)},
                           .bias_grad = matrix(out.bias),
                           .beta_grad = matrix(out.beta)},
                          context);
}

gemm::Problem describe_segments(const Segments& segments, const Tensor& out) {
  const auto operand_of = [](at::TensorList tensors, int64_t across) {
    std::vector<gemm::Operand> operands;
    for (const Tensor& x : tensors) operands.push_back(matrix_operand(x));
    return gemm::joined(std::move(operands), static_cast<int>(across));
  };
  const gemm::Operand a = operand_of(segments.inputs, 1);
  const gemm::Operand b = operand_of(segments.weights, segments.across());
  check_dimensions(a.size.row, b.size.row, a.size.col);
  return {{1, 1, a.size.row, b.size.row},
          a,
          b,
          {.out = matrix_view(out), .bias = matrix_view(segments.bias.value_or(Tensor()))},
          allows_tf32(segments.inputs[0].scalar_type())};
}

std::vector<gemm::Term> describe_terms(const Terms& terms) {
  std::vector<gemm::Term> found;
  found.reserve(terms.inputs.size());
  for (size_t i = 0; i < terms.inputs.size(); ++i) {
    const Tensor& b = terms.weights[i];
    const Coord groups{1, b.dim() > 2 ? b.size(0) : 1};
    found.push_back(
        {matrix_operand(terms.inputs[i]), {batch_view(b), groups, b.size(-2), b.size(-1)}});
  }
  return found;
}

void multiply_segments_cuda(const Segments& segments, const Tensor& out) {
  CudaContext context = context_for_products(out);
  gemm::run_adapted(describe_segments(segments, out), describe_terms(segments.terms),
                    forced_route(), context);
}

void adapted_layer_cuda(const AdaptedLayer& args, const variable_list& results) {
  const Tensor input = as_rows(args.input), out = as_rows(results[0]);
  const Tensor c =
      given(args.residual) ? as_rows(args.residual->expand(results[0].sizes())) : Tensor();
  gemm::Problem problem = describe_segments({input, args.weight, args.bias}, out);
  problem.output.c = matrix_view(c);
  problem.output.activation = args.activation;
  if (args.keeps) problem.output.pre_activation = matrix_view(as_rows(results[1]));
  CudaContext context = context_for_products(out);
  gemm::run_adapted(problem, describe_terms(args.terms), forced_route(), context);
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  implement_gemm<gemm_cuda>(library, c10::DispatchKey::CUDA);
  library.def(
      "_explain_gemm(Tensor a, Tensor b, Tensor? c, ScalarType? out_dtype, int? split_k, str? "
      "activation, Tensor? "
      "out) -> int[]",
      torch::dispatch(c10::DispatchKey::CUDA, TORCH_FN(explain)));
}

}  // namespace torch_ext::ops
