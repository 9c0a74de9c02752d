// The schemas and the steps of _projections.
#include <ATen/ops/cat.h>

#include "ops/blocks/block.h"
#include "ops/common/layer_checks.h"
#include "ops/products/scaled.h"
#include "ops/products/segments.h"
#include "ops/projections/projections.h"

namespace torch_ext::ops {
namespace {

Tensor empty_with_width(const Tensor& like, int64_t width) {
  c10::SymDimVector shape(like.sym_sizes());
  shape.back() = width;
  return at::empty_symint(shape, like.options());
}

OptionalTensor joined_bias(const JoinedProjections& args, const Columns& columns) {
  const auto given = std::ranges::find_if(args.biases, &Tensor::defined);
  if (given == args.biases.end()) return std::nullopt;
  variable_list pieces;
  int64_t end = 0;
  for (size_t i = 0; i < columns.count(); ++i) {
    const Tensor& bias = args.biases.at(i);
    const int64_t next = columns.starts[i] + (bias.defined() ? 0 : columns.widths[i]);
    if (next > end) pieces.push_back(given->new_zeros({next - end}));
    if (bias.defined()) pieces.push_back(bias);
    end = columns.starts[i] + columns.widths[i];
  }
  return at::cat(pieces);
}

void check_layers(const JoinedProjections& args) {
  constexpr const char* kOp = Projections::kName;
  const int64_t size = args.heads.size;
  TORCH_CHECK(args.count() >= (args.heads.changes() ? Heads::kChanged : 1), kOp,
              ": expected a weight, and two beside work on heads, got ", args.count());
  TORCH_CHECK(size > 0 ? args.input.dim() == 3 : size == 0 && !args.heads.changes(), kOp,
              ": expected a positive head_size and an input of [batch, length, width] for heads, "
              "got ",
              size, " and ", args.input.sym_sizes());
  for (size_t i = 0; i < args.count(); ++i) {
    const Tensor &weight = args.weights.at(i), &bias = args.biases.at(i);
    check_layer(kOp, args.input, {"weight", weight});
    if (bias.defined()) check_bias(kOp, {"bias", bias}, weight.sym_size(0), {"input", args.input});
    TORCH_CHECK(size == 0 || weight.size(0) % size == 0, kOp, ": expected whole heads of ", size,
                ", got a weight of shape ", weight.sym_sizes());
  }
  args.terms.check(kOp, args.input, args.given_weights());
}

// q and k after their norm.
Columns changed_columns(const Columns& columns) {
  Columns changed;
  for (size_t i = 0; i < Heads::kChanged; ++i) changed.add(columns.widths[i]);
  return changed;
}

variable_list through_norm(const Projections& args) {
  if (!args.eps) return {args.layers.input};
  return args.norm(args.layers.weights[0].scalar_type()).call_without_needless_copy();
}

// Gives `step` its operands in FP8, and returns the norm's outputs.
variable_list quantize_operands(const Projections& args, const Wanted& of_input, bool passes_on,
                                JoinedProjections& step, Projections::Forward& pass) {
  check_quantizable(Projections::kName, {"weight", step.weights[0]});
  const auto [outputs, input] =
      args.eps ? quantize_norm(args.norm(step.weights[0].scalar_type()), of_input)
               : QuantizedNorm{{step.input}, quantize(as_rows(step.input), of_input)};
  const c10::SymDimVector shape{step.columns().total(), step.input.sym_size(-1)};
  const Layouts weights =
      quantize_joined(step.given_weights(), -2, weight_layouts(shape, input.plain, passes_on));
  std::tie(step.input_values, step.input_scales) = std::tie(input.plain.values, input.plain.scales);
  std::tie(step.weight_values, step.weight_scales) =
      std::tie(weights.plain.values, weights.plain.scales);
  std::tie(pass.kept_input, pass.kept_weights) = std::tie(input.transposed, weights.transposed);
  return outputs;
}

// One layer by itself, of a step that has those operands.
Tensor quantized_layer(const JoinedProjections& step, size_t index) {
  Layouts weight{{step.weight_values, step.weight_scales, kWeightGrain}};
  const Columns all = step.columns();
  if (all.count() > 1) weight = part_of(weight, -2, all.starts[index], all.widths[index]);
  const GemmArgs epilogue{.bias = as_optional(step.biases.at(index)),
                          .out_dtype = step.input.scalar_type()};
  return run_scaled_gemm(
      product_of({step.input_values, step.input_scales}, weight.plain, epilogue, {}, step.input));
}

variable_list project_to(const Projections& args, const Projections& to) {
  TORCH_CHECK(args.joins || (args.layers.heads.size == 0 && !args.layers.heads.changes()),
              "_projections: expected joins beside heads");
  TORCH_CHECK(args.layers.count() > 0, "_projections: expected a weight0, got None");
  TORCH_CHECK(args.eps || !args.second.is_given(),
              "_projections: expected a norm beside skips or copies");
  for (size_t i = args.layers.count(); i < kMostAdapters; ++i) {
    TORCH_CHECK(!args.adapters.at(i), "_projections: expected a weight beside each adapter");
  }
  TORCH_CHECK(args.precision == Precision::Own || !args.adapter_pass(),
              "_projections: expected no precision beside adapters, got 'fp8'");
  const Heads& heads = args.layers.heads;
  if (has_tangent(args) || tracks_gradient(heads.cos) || tracks_gradient(heads.sin)) {
    return args.unfused();
  }
  if (tracks_gradient(args)) return args.differentiate(to);
  const KernelGuard guard;
  Adapters pass = args.adapter_pass();
  return args.forward(pass).results;
}

variable_list project(const Projections& args) { return project_to(args, args); }

// A norm takes its input as it is, and rounds its result.
variable_list project_with_autocast(Projections args) {
  const c10::impl::ExcludeDispatchKeyGuard once(c10::autocast_dispatch_keyset);
  for (Adapter& each : args.adapters) each.autocast();
  Projections whole = args;
  JoinedProjections &layers = args.layers, &to = whole.layers;
  if (!args.eps) autocast_pair(layers.input, to.input);
  for (size_t i = 0; i < layers.count(); ++i) {
    autocast_pair(layers.weights.at(i), to.weights.at(i));
    OptionalTensor bias = as_optional(layers.biases.at(i));
    autocast_addend(bias, layers.input.device().type());
    autocast_bias_for_cublas(bias, layers.weights.at(i));
    to.biases.at(i) = layers.biases.at(i) = bias;
  }
  return project_to(args, whole);
}

}  // namespace

void Columns::add(int64_t width, int64_t step) {
  starts.push_back(round_up(total(), step));
  widths.push_back(width);
}

Tensor Columns::part_of(const Tensor& joined, size_t index, int64_t head_size) const {
  c10::SymDimVector shape(joined.sym_sizes()), strides(joined.sym_strides());
  shape.back() = head_size > 0 ? head_size : widths[index];
  if (head_size > 0) {
    shape.insert(shape.begin() + 1, widths[index] / head_size);
    strides.insert(strides.begin() + 1, head_size);
  }
  return joined.as_strided_symint(shape, strides, joined.sym_storage_offset() + starts[index]);
}

size_t JoinedProjections::count() const {
  return std::ranges::find_if_not(weights, &Tensor::defined) - weights.begin();
}

// As multiply_segments lays them.
Columns JoinedProjections::columns() const {
  Columns found;
  const int64_t line = padded_to_lines(1, weights[0].scalar_type()).expect_int();
  for (size_t i = 0; i < count(); ++i) found.add(weights.at(i).size(0), line);
  return found;
}

variable_list JoinedProjections::run() const {
  check_layers(*this);
  const Columns all = columns();
  variable_list joined{empty_with_width(input, all.total())};
  if (heads.normalises()) joined.push_back(empty_with_width(input, changed_columns(all).total()));
  variable_list before;
  for (size_t i = 0; heads.changes() && i < Heads::kChanged; ++i) {
    heads.check(before.emplace_back(all.part_of(joined[0], i, heads.size)), i);
  }
  if (input.is_meta() || joined[0].numel() == 0) return joined;

  const OptionalTensor bias = joined_bias(*this, all);
  if (input_values.defined()) {
    call_flat(
        product_of({input_values, input_scales}, {weight_values, weight_scales}, {.bias = bias}),
        ScaledOperator<ScaledArgs>::call_out, as_rows(joined[0]));
  } else {
    multiply_segments({as_rows(input), given_weights(), bias, terms}, as_rows(joined[0]));
  }
  if (!heads.changes()) return joined;
  variable_list after = before;
  for (size_t i = 0; heads.normalises() && i < Heads::kChanged; ++i) {
    after[i] = changed_columns(all).part_of(joined[1], i, heads.size);
  }
  HeadsPass{heads, before, after}.run();
  return joined;
}

variable_list JoinedProjections::results_in(const variable_list& joined) const {
  const Columns all = columns();
  variable_list results;
  for (size_t i = 0; i < all.count(); ++i) {
    results.push_back(heads.normalises() && i < Heads::kChanged
                          ? changed_columns(all).part_of(joined[1], i, heads.size)
                          : all.part_of(joined[0], i, heads.size));
  }
  return results;
}

Tensor JoinedProjections::layer(const Tensor& x, size_t index, const Adapter& adapter,
                                Precision precision) const {
  const GemmArgs args{.a = x, .b = weights.at(index).t(), .bias = as_optional(biases.at(index))};
  return precision == Precision::Fp8 ? fp8_product(args, {}) : adapter.added_to(run_gemm(args), x);
}

Tensor JoinedProjections::cut_into_heads(const Tensor& result, size_t index) const {
  if (heads.size == 0) return result;
  const Tensor cut =
      result.unflatten(-1, {weights.at(index).size(0) / heads.size, heads.size}).transpose(1, 2);
  return heads.changes() && index < Heads::kChanged ? heads.unfused(cut, index) : cut;
}

variable_list HeadsBackward::run() const {
  variable_list grads{q_grad, k_grad};
  if (v_grad.defined()) grads.push_back(v_grad);
  Columns columns;
  for (const Tensor& x : grads) columns.add(x.size(1) * heads.size);
  variable_list found{at::empty_symint({q_grad.sym_size(0), q_grad.sym_size(2), columns.total()},
                                       q_grad.options())};
  if (weight_dtype) {
    found.push_back(at::empty({Heads::kChanged, heads.size}, q_grad.options().dtype(weight_dtype)));
  }
  if (q_grad.is_meta()) return found;
  if (found[0].numel() == 0) {
    found.back().zero_();
    return found;
  }
  variable_list results;
  for (size_t i = 0; i < grads.size(); ++i)
    results.push_back(columns.part_of(found[0], i, heads.size));
  const variable_list norm_inputs{q_input, k_input};
  HeadsPass{heads, grads, results, true, norm_inputs, weight_dtype ? found[1] : Tensor()}.run();
  return found;
}

Norm Projections::norm(at::ScalarType dtype) const {
  return {layers.input, norm_weight, norm_bias, {}, {eps.value_or(0), offset, centers},
          second,       dtype};
}

Projections::Forward Projections::forward(Adapters& adapted, bool weights_learn,
                                          bool passes_on) const {
  JoinedProjections step = layers;
  Forward pass;
  const bool in_fp8 = precision == Precision::Fp8;
  const Wanted of_input{Grain::Row, only_if(weights_learn, kTransposedInputGrain)};
  const variable_list normalised =
      in_fp8 ? quantize_operands(*this, of_input, passes_on, step, pass) : through_norm(*this);
  step.input = normalised[0];
  adapted.forward(step.input);
  step.terms = adapted.terms();
  pass.input = step.input;
  if (joins) {
    const variable_list joined = call(step);
    pass.results = step.results_in(joined);
    if (step.heads.normalises()) pass.joined = joined[0];
  } else if (in_fp8) {
    check_layers(step);
    for (size_t i = 0; i < step.count(); ++i) pass.results.push_back(quantized_layer(step, i));
  } else {
    for (size_t i = 0; i < step.count(); ++i) {
      pass.results.push_back(!adapters.at(i)
                                 ? step.layer(step.input, i, {})
                                 : call(AdaptedLayer{.input = step.input,
                                                     .weight = step.weights.at(i),
                                                     .bias = as_optional(step.biases.at(i)),
                                                     .terms = step.terms.of_layer(i)})[0]);
    }
  }
  if (second.is_given()) pass.results.push_back(normalised[1]);
  return pass;
}

variable_list Projections::unfused() const {
  const variable_list normalised = through_norm(*this);
  variable_list results;
  for (size_t i = 0; i < layers.count(); ++i) {
    results.push_back(
        layers.cut_into_heads(layers.layer(normalised[0], i, adapters.at(i), precision), i));
  }
  if (second.is_given()) results.push_back(normalised[1]);
  return results;
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  using enum c10::DispatchKey;
  const std::string layers = c10::str(
      "Tensor input, Tensor? weight0, Tensor? weight1, Tensor? weight2, Tensor? bias0, "
      "Tensor? bias1, Tensor? bias2, ",
      kHeadsSchema);
  define_step<JoinedProjections>(
      library, c10::str("(", layers, ", ", Terms::kSchema,
                        ", Tensor? input_values=None, Tensor? input_scales=None, Tensor? "
                        "weight_values=None, Tensor? weight_scales=None) -> Tensor[]"));
  define_step<HeadsBackward>(
      library, c10::str("(Tensor q_grad, Tensor k_grad, Tensor? v_grad, Tensor? q_input, "
                        "Tensor? k_input, ScalarType? weight_dtype, ",
                        kHeadsSchema, ") -> Tensor[]"));
  library.def(c10::str("_projections(", layers,
                       ", bool joins=False, Tensor? norm_weight=None, Tensor? norm_bias=None, "
                       "float? eps=None, float offset=0., bool centers=False, bool skips=False, "
                       "bool copies=False, ",
                       adapters_schema(), ", str? precision=None) -> Tensor[]")
                  .c_str());
  implement_packed<Projections, project>(library, CompositeImplicitAutograd);
  implement_packed<Projections, project_with_autocast>(library, AutocastCUDA);
  implement_packed<Projections, project_with_autocast>(library, AutocastCPU);
}

}  // namespace torch_ext::ops
