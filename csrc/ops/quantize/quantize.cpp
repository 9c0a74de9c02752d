// Schemas, checks and results of the operators that quantise.
#include "ops/quantize/quantize.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/ops/empty.h>

#include "ops/common/layer_checks.h"
#include "ops/quantize/precision.h"

namespace torch_ext::ops {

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
        empty(count_blocks(k), grain == Grain::Block ? count_blocks(lines) : lines, at::kFloat),
        grain};
  };
  TORCH_CHECK(!wanted.sums || wanted.transposed != Grain::None,
              "_quantize: expected the transposed layout beside sums");
  return {operand(rows, cols, wanted.plain), operand(cols, rows, wanted.transposed),
          wanted.sums ? empty(count_blocks(rows), cols, at::kFloat) : Tensor()};
}

namespace {

void fill_layouts(const Tensor& x, const Tensor& index, const Layouts& out) {
  if ((index.defined() ? index.numel() * x.size(1) : x.numel()) == 0) return;
  if constexpr (kHasCuda) {
    if (x.is_cuda() && quantize_cuda(x, index, out)) return;
  }
  quantize_by_formula(x, index, out);
}

void fill_hidden(const HiddenStep& step, const Layouts& out) {
  if (step.pre_activations.is_meta() || step.pre_activations.numel() == 0) return;
  if constexpr (kHasCuda) {
    if (step.pre_activations.is_cuda() && quantize_hidden_cuda(step, out)) return;
  }
  quantize_hidden_by_formula(step, out);
}

void fill_hidden_backward(const HiddenStep& step, const Tensor& grad, const HiddenGradients& out) {
  if (grad.is_meta() || grad.numel() == 0) return;
  if constexpr (kHasCuda) {
    if (grad.is_cuda() && quantize_hidden_backward_cuda(step, grad, out)) return;
  }
  quantize_hidden_backward_by_formula(step, grad, out);
}

struct QuantizeMatrix {
  static constexpr const char* kName = "_quantize";
  Tensor x;
  TensorOrNone index, second;
  Wanted wanted;
  TensorOrNone third;
  bool joins_cols = false;

  static auto fields(auto& x) {
    return std::tie(x.x, x.index, x.second, x.wanted.plain, x.wanted.transposed, x.wanted.sums,
                    x.third, x.joins_cols);
  }

  int64_t dim() const { return joins_cols ? -1 : -2; }

  variable_list parts() const {
    variable_list all{x, second, third};
    std::erase_if(all, [](const Tensor& part) { return !part.defined(); });
    return all;
  }

  std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> run() const {
    check();
    const variable_list all = parts();
    c10::SymInt rows = index.defined() ? index.sym_size(0) : x.sym_size(-2), cols = x.sym_size(-1);
    for (size_t i = 1; i < all.size(); ++i) (joins_cols ? cols : rows) += all[i].sym_size(dim());
    const Layouts out = empty_layouts(x, rows, cols, wanted);
    if (!x.is_meta() && all.size() > 1) {
      int64_t first = 0;
      for (const Tensor& part : all) {
        fill_layouts(part, {}, part_of(out, dim(), first, part.size(dim())));
        first += part.size(dim());
      }
    } else if (!x.is_meta()) {
      fill_layouts(x, index.defined() ? index.contiguous() : Tensor(), out);
    }
    return {out.plain.values, out.plain.scales, out.transposed.values, out.transposed.scales,
            out.sums};
  }

  void check() const {
    check_quantizable(kName, {"x", x});
    const variable_list all = parts();
    TORCH_CHECK(x.dim() == 2 || (x.dim() == 3 && !index.defined() && all.size() == 1), kName,
                ": expected x to be a matrix, or a batch without index and below, got shape ",
                x.sym_sizes());
    if (index.defined()) {
      check_same_device(kName, {"index", index}, {"x", x});
      TORCH_CHECK(index.dim() == 1 && index.scalar_type() == at::kInt && all.size() == 1, kName,
                  ": expected index to be a vector of int32, without below");
    }
    if (all.size() == 1) return;
    for (const Tensor& part : all) {
      check_operands(kName, {"x", x}, {"below", part});
      TORCH_CHECK(part.dim() == 2 && expect_equal(part.sym_size(dim()) % kScaleBlock, 0) &&
                      expect_equal(part.sym_size(-3 - dim()), x.sym_size(-3 - dim())),
                  kName, ": expected parts of whole blocks that fit together, got ", x.sym_sizes(),
                  " and ", part.sym_sizes());
    }
  }

  Layouts layouts() const {
    const auto [values, scales, transposed_values, transposed_scales, sums] = call(*this);
    return {{values, scales, wanted.plain},
            {transposed_values, transposed_scales, wanted.transposed},
            sums};
  }
};

// With contiguous scores. Also returns the inner width.
std::pair<HiddenStep, c10::SymInt> checked_step(const char* op, const HiddenStep& step) {
  const auto& [pre_activations, is_gated, gating, scores] = step;
  const Named first{"pre_activations", pre_activations};
  check_quantizable(op, first);
  check_gating(op, gating, is_gated);
  const int64_t halves = is_gated ? 2 : 1;
  TORCH_CHECK(pre_activations.dim() == 2 &&
                  expect_equal(pre_activations.sym_size(1) % (halves * kScaleBlock), 0),
              op, ": expected pre_activations of whole blocks of columns, got shape ",
              pre_activations.sym_sizes());
  if (scores.defined()) {
    check_same_device(op, {"scores", scores}, first);
    TORCH_CHECK(is_gated && scores.scalar_type() == at::kFloat && scores.dim() == 1 &&
                    expect_equal(scores.sym_size(0), pre_activations.sym_size(0)),
                op, ": expected scores of float32 for each row, beside a gate");
  }
  return {{pre_activations, is_gated, gating, scores.defined() ? scores.contiguous() : Tensor()},
          pre_activations.sym_size(1) / halves};
}

struct QuantizeHidden : HiddenStep {
  static constexpr const char* kName = "_quantize_hidden";

  static auto fields(auto& x) {
    return std::tie(x.pre_activations, x.is_gated, x.gating.activation, x.scores, x.gating.limit,
                    x.gating.up_offset);
  }

  std::tuple<Tensor, Tensor> run() const {
    const auto [step, inner] = checked_step(kName, *this);
    const Layouts out =
        empty_layouts(pre_activations, pre_activations.sym_size(0), inner, {Grain::Row});
    fill_hidden(step, out);
    return {out.plain.values, out.plain.scales};
  }
};

struct QuantizeHiddenBackward : HiddenStep {
  static constexpr const char* kName = "_quantize_hidden_backward";
  Tensor grad;
  Wanted wanted;
  Grain of_hidden;

  static auto fields(auto& x) {
    return std::tie(x.grad, x.pre_activations, x.is_gated, x.gating.activation, x.scores,
                    x.wanted.plain, x.wanted.transposed, x.wanted.sums, x.of_hidden, x.gating.limit,
                    x.gating.up_offset);
  }

  std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> run() const {
    const auto [step, inner] = checked_step(kName, *this);
    const c10::SymInt rows = pre_activations.sym_size(0);
    check_operands(kName, {"pre_activations", pre_activations}, {"grad", grad});
    check_shape(kName, {"grad", grad}, {rows, inner});
    const HiddenGradients out{empty_layouts(grad, rows, pre_activations.sym_size(1), wanted),
                              empty_layouts(grad, rows, inner, {.transposed = of_hidden}),
                              scores.defined()
                                  ? at::empty_symint({count_blocks(inner), rows}, scores.options())
                                  : Tensor()};
    fill_hidden_backward(step, grad, out);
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

}  // namespace

Layouts quantize(const Tensor& x, const Wanted& wanted, const Tensor& index) {
  return QuantizeMatrix{.x = x, .index = index, .wanted = wanted}.layouts();
}

Layouts quantize_joined(at::TensorList parts, int64_t dim, const Wanted& wanted) {
  const auto part = [&](size_t i) { return i < parts.size() ? parts[i] : Tensor(); };
  return QuantizeMatrix{parts[0], {}, part(1), wanted, part(2), dim == -1}.layouts();
}

Wanted weight_layouts(c10::SymIntArrayRef shape, const Quantized& input, bool passes_on) {
  const c10::SymInt activations = input.values.sym_size(0) * (shape[0] + shape[1]) * 2;
  const bool is_small = TORCH_STATICALLY_KNOWN_TRUE((shape[0] * shape[1] * 8).sym_le(activations));
  // A checkpoint or an offloading hook says that memory is short.
  const bool keeps = passes_on && is_small && !at::SavedTensorDefaultHooks::get_hooks();
  return {kWeightGrain, only_if(keeps, kWeightGrain)};
}

Quantized quantize_hidden(const HiddenStep& step) {
  const auto [values, scales] = call(QuantizeHidden{step});
  return {values, scales};
}

HiddenGradients quantize_hidden_backward(const HiddenStep& step, const Tensor& grad,
                                         const Wanted& wanted, Grain of_hidden) {
  HiddenGradients out;
  auto& [plain, transposed, sums] = out.pre_activation_grads;
  std::tie(plain.values, plain.scales, transposed.values, transposed.scales, sums,
           out.hidden.transposed.values, out.hidden.transposed.scales, out.score_grads) =
      call(QuantizeHiddenBackward{step, grad, wanted, of_hidden});
  out.hidden.transposed.grain = of_hidden;
  return out;
}

Layouts part_of(const Layouts& whole, int64_t dim, int64_t first, int64_t count) {
  const auto blocks = [&](const Tensor& x, int64_t along) {
    return x.narrow(along, first / kScaleBlock, count / kScaleBlock);
  };
  const auto part = [&](const Quantized& x, bool cuts_k) -> Quantized {
    if (!x) return {};
    if (cuts_k) return {x.values.narrow(-1, first, count), blocks(x.scales, -2), x.grain};
    return {x.values.narrow(-2, first, count),
            x.grain == Grain::Block ? blocks(x.scales, -1) : x.scales.narrow(-1, first, count),
            x.grain};
  };
  Tensor sums = whole.sums;
  if (sums.defined()) sums = dim == -1 ? sums.narrow(-1, first, count) : blocks(sums, -2);
  return {part(whole.plain, dim == -1), part(whole.transposed, dim == -2), sums};
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  define_step<QuantizeMatrix>(
      library,
      "(Tensor x, Tensor? index, Tensor? below, int plain, int transposed, bool sums, "
      "Tensor? third=None, bool joins_cols=False) -> (Tensor, Tensor, Tensor, Tensor, Tensor)");
  const std::string step =
      "Tensor pre_activations, bool is_gated, str activation, Tensor? scores, ";
  define_step<QuantizeHidden>(library, "(" + step + kGatingOptions + ") -> (Tensor, Tensor)");
  define_step<QuantizeHiddenBackward>(
      library, "(Tensor grad, " + step + "int plain, int transposed, bool sums, int hidden, " +
                   kGatingOptions +
                   ") -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)");
}

}  // namespace torch_ext::ops
