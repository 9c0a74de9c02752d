// Schemas, checks and results of the operators that quantise.
#include "ops/quantize/quantize.h"

#include <ATen/ops/empty.h>

#include "ops/common/layer_checks.h"
#include "ops/common/packed.h"
#include "ops/common/steps.h"
#include "ops/quantize/formulas.h"
#include "ops/quantize/precision.h"

namespace torch_ext::ops {
namespace {

Grain to_grain(int64_t number) {
  TORCH_CHECK(0 <= number && number <= 2, "_quantize: expected a grain of 0, 1 or 2, got ", number);
  return static_cast<Grain>(number);
}

int64_t to_number(Grain grain) { return static_cast<int64_t>(grain); }

// For a matrix of `like`'s batch.
Layouts empty_layouts(const Tensor& like, const c10::SymInt& rows, const c10::SymInt& cols,
                      const Wanted& wanted) {
  const auto empty = [&](const c10::SymInt& height, const c10::SymInt& width,
                         at::ScalarType dtype) {
    c10::SymDimVector shape(like.sym_sizes().slice(0, like.dim() - 2));
    shape.append({height, width});
    return at::empty_symint(shape, like.options().dtype(dtype));
  };
  const auto operand = [&](const c10::SymInt& lines, const c10::SymInt& k, Grain grain) {
    if (grain == Grain::None) return Quantized{};
    return Quantized{
        empty(lines, count_blocks(k) * kScaleBlock, at::kFloat8_e4m3fn),
        empty(count_blocks(k), grain == Grain::Row ? lines : count_blocks(lines), at::kFloat)};
  };
  TORCH_CHECK(!wanted.sums || wanted.transposed != Grain::None,
              "_quantize: expected the transposed layout beside sums");
  return {operand(rows, cols, wanted.plain), operand(cols, rows, wanted.transposed),
          wanted.sums ? empty(count_blocks(rows), cols, at::kFloat) : Tensor()};
}

struct QuantizeMatrix {
  static constexpr const char* kName = "_quantize";
  const QuantizeKernels* kernels;

  std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> operator()(const Tensor& x,
                                                                const OptionalTensor& index,
                                                                const OptionalTensor& below,
                                                                int64_t plain, int64_t transposed,
                                                                bool sums) const {
    const KernelGuard guard;
    check(x, index, below);
    const c10::SymInt rows = given(index) ? index->sym_size(0) : x.sym_size(-2);
    const Layouts out = empty_layouts(x, given(below) ? rows * 2 : rows, x.sym_size(-1),
                                      {to_grain(plain), to_grain(transposed), sums});
    if (kernels != nullptr && given(below)) {
      fill(x, {}, part_of(out, -2, 0, x.size(0)));
      fill(*below, {}, part_of(out, -2, x.size(0), x.size(0)));
    } else if (kernels != nullptr) {
      fill(x, given(index) ? index->contiguous() : Tensor(), out);
    }
    return {out.plain.values, out.plain.scales, out.transposed.values, out.transposed.scales,
            out.sums};
  }

 private:
  static void check(const Tensor& x, const OptionalTensor& index, const OptionalTensor& below) {
    check_quantizable(kName, {"x", x});
    TORCH_CHECK(x.dim() == 2 || (x.dim() == 3 && !given(index) && !given(below)), kName,
                ": expected x to be a matrix, or a batch without index and below, got shape ",
                x.sym_sizes());
    if (given(index)) {
      check_same_device(kName, {"index", *index}, {"x", x});
      TORCH_CHECK(index->dim() == 1 && index->scalar_type() == at::kInt && !given(below), kName,
                  ": expected index to be a vector of int32, without below");
    }
    if (given(below)) {
      check_operands(kName, {"x", x}, {"below", *below});
      TORCH_CHECK(std::ranges::equal(x.sym_sizes(), below->sym_sizes(), expect_equal) &&
                      expect_equal(x.sym_size(0) % kScaleBlock, 0),
                  kName, ": expected x of whole blocks of rows, and below of its shape, got ",
                  x.sym_sizes(), " and ", below->sym_sizes());
    }
  }

  void fill(const Tensor& x, const Tensor& index, const Layouts& out) const {
    if ((index.defined() ? index.numel() * x.size(1) : x.numel()) == 0) return;
    if (!kernels->matrix(x, index, out)) quantize_by_formula(x, index, out);
  }
};

// Also returns the inner width.
std::pair<HiddenStep, c10::SymInt> checked_step(const char* op, const Tensor& pre_activations,
                                                bool is_gated, const Gating& gating,
                                                const OptionalTensor& scores) {
  const Named first{"pre_activations", pre_activations};
  check_quantizable(op, first);
  check_gating(op, gating, is_gated);
  const int64_t halves = is_gated ? 2 : 1;
  TORCH_CHECK(pre_activations.dim() == 2 &&
                  expect_equal(pre_activations.sym_size(1) % (halves * kScaleBlock), 0),
              op, ": expected pre_activations of whole blocks of columns, got shape ",
              pre_activations.sym_sizes());
  if (given(scores)) {
    check_same_device(op, {"scores", *scores}, first);
    TORCH_CHECK(is_gated && scores->scalar_type() == at::kFloat && scores->dim() == 1 &&
                    expect_equal(scores->sym_size(0), pre_activations.sym_size(0)),
                op, ": expected scores of float32 for each row, beside a gate");
  }
  return {{pre_activations, is_gated, gating, given(scores) ? scores->contiguous() : Tensor()},
          pre_activations.sym_size(1) / halves};
}

struct QuantizeHidden {
  static constexpr const char* kName = "_quantize_hidden";
  const QuantizeKernels* kernels;

  std::tuple<Tensor, Tensor> operator()(const Tensor& pre_activations, bool is_gated,
                                        std::string_view activation, const OptionalTensor& scores,
                                        std::optional<double> limit, double up_offset) const {
    const KernelGuard guard;
    const Gating gating{parse_activation_of(kName, activation), limit, up_offset};
    const auto [step, inner] = checked_step(kName, pre_activations, is_gated, gating, scores);
    const Layouts out =
        empty_layouts(pre_activations, pre_activations.sym_size(0), inner, {Grain::Row});
    if (kernels != nullptr && pre_activations.numel() > 0 && !kernels->hidden(step, out)) {
      quantize_hidden_by_formula(step, out);
    }
    return {out.plain.values, out.plain.scales};
  }
};

struct QuantizeHiddenBackward {
  static constexpr const char* kName = "_quantize_hidden_backward";
  const QuantizeKernels* kernels;

  std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> operator()(
      const Tensor& grad, const Tensor& pre_activations, bool is_gated, std::string_view activation,
      const OptionalTensor& scores, int64_t plain, int64_t transposed, bool sums, int64_t hidden,
      std::optional<double> limit, double up_offset) const {
    const KernelGuard guard;
    const Gating gating{parse_activation_of(kName, activation), limit, up_offset};
    const auto [step, inner] = checked_step(kName, pre_activations, is_gated, gating, scores);
    const c10::SymInt rows = pre_activations.sym_size(0);
    check_operands(kName, {"pre_activations", pre_activations}, {"grad", grad});
    check_shape(kName, {"grad", grad}, {rows, inner});
    const HiddenGradients out{empty_layouts(grad, rows, pre_activations.sym_size(1),
                                            {to_grain(plain), to_grain(transposed), sums}),
                              empty_layouts(grad, rows, inner, {.transposed = to_grain(hidden)}),
                              given(scores)
                                  ? at::empty_symint({count_blocks(inner), rows}, scores->options())
                                  : Tensor()};
    if (kernels != nullptr && grad.numel() > 0 && !kernels->hidden_backward(step, grad, out)) {
      quantize_hidden_backward_by_formula(step, grad, out);
    }
    const auto& [by_rows, by_cols, column_sums] = out.pre_activation_grads;
    return {by_rows.values,
            by_rows.scales,
            by_cols.values,
            by_cols.scales,
            column_sums,
            out.hidden.transposed.values,
            out.hidden.transposed.scales,
            out.score_grads};
  }
};

template <class Kernel, class... Arguments>
auto call_like(const Arguments&... arguments) {
  static const auto op = operator_like<Kernel>(Kernel::kName);
  return op.call(arguments...);
}

}  // namespace

Layouts quantize(const Tensor& x, const Wanted& wanted, const Tensor& index, const Tensor& below) {
  const auto [values, scales, transposed_values, transposed_scales, sums] =
      call_like<QuantizeMatrix>(x, as_optional(index), as_optional(below), to_number(wanted.plain),
                                to_number(wanted.transposed), wanted.sums);
  return {{values, scales}, {transposed_values, transposed_scales}, sums};
}

Quantized quantize_hidden(const HiddenStep& step) {
  const auto [values, scales] = call_like<QuantizeHidden>(
      step.pre_activations, step.is_gated, *name_of(step.gating.activation),
      as_optional(step.scores), step.gating.limit, step.gating.up_offset);
  return {values, scales};
}

HiddenGradients quantize_hidden_backward(const HiddenStep& step, const Tensor& grad,
                                         const Wanted& wanted, Grain of_hidden) {
  HiddenGradients out;
  auto& [plain, transposed, sums] = out.pre_activation_grads;
  std::tie(plain.values, plain.scales, transposed.values, transposed.scales, sums,
           out.hidden.transposed.values, out.hidden.transposed.scales, out.score_grads) =
      call_like<QuantizeHiddenBackward>(
          grad, step.pre_activations, step.is_gated, *name_of(step.gating.activation),
          as_optional(step.scores), to_number(wanted.plain), to_number(wanted.transposed),
          wanted.sums, to_number(of_hidden), step.gating.limit, step.gating.up_offset);
  return out;
}

Layouts part_of(const Layouts& whole, int64_t dim, int64_t first, int64_t count) {
  const auto blocks = [&](const Tensor& x, int64_t along) {
    return x.narrow(along, first / kScaleBlock, count / kScaleBlock);
  };
  const auto part = [&](const Quantized& x, bool cuts_k) -> Quantized {
    if (!x.values.defined()) return {};
    if (cuts_k) return {x.values.narrow(-1, first, count), blocks(x.scales, -2)};
    const bool by_row = x.scales.size(-1) == x.values.size(-2);
    return {x.values.narrow(-2, first, count),
            by_row ? x.scales.narrow(-1, first, count) : blocks(x.scales, -1)};
  };
  Tensor sums = whole.sums;
  if (sums.defined()) sums = dim == -1 ? sums.narrow(-1, first, count) : blocks(sums, -2);
  return {part(whole.plain, dim == -1), part(whole.transposed, dim == -2), sums};
}

void implement_quantize(torch::Library& library, c10::DispatchKey backend,
                        const QuantizeKernels* kernels) {
  const auto implement = [&]<class Kernel>(Kernel kernel) {
    library.impl(Kernel::kName, torch::dispatch(backend, std::move(kernel)));
  };
  implement(QuantizeMatrix{kernels});
  implement(QuantizeHidden{kernels});
  implement(QuantizeHiddenBackward{kernels});
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  define_step(
      library,
      "_quantize(Tensor x, Tensor? index, Tensor? below, int plain, int transposed, bool sums) -> "
      "(Tensor, Tensor, Tensor, Tensor, Tensor)");
  const std::string step =
      "Tensor pre_activations, bool is_gated, str activation, Tensor? scores, ";
  define_step(library, "_quantize_hidden(" + step + kGatingOptions + ") -> (Tensor, Tensor)");
  define_step(library, "_quantize_hidden_backward(Tensor grad, " + step +
                           "int plain, int transposed, bool sums, int hidden, " + kGatingOptions +
                           ") -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)");
  static constexpr auto kDeclines = [](const auto&... /*arguments*/) { return false; };
  static constexpr QuantizeKernels kFormulas{kDeclines, kDeclines, kDeclines};
  implement_quantize(library, c10::DispatchKey::CPU, &kFormulas);
  implement_quantize(library, c10::DispatchKey::Meta, nullptr);
}

}  // namespace torch_ext::ops
