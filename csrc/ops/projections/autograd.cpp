// The autograd node of _projections. The input's gradient is one product, with a segment of K for
// each layer. The norm's result is not kept, since one pass makes it again.
#include <ATen/SavedTensorHooks.h>
#include <ATen/ops/zeros.h>

#include "ops/common/layer_checks.h"
#include "ops/products/scaled.h"
#include "ops/projections/projections.h"
#include "ops/splitk/operator.h"

namespace torch_ext::ops {
namespace {

// The gradients of the layers' products, as matrices. That of an unused result is undefined.
struct LayerGradients {
  Columns columns;
  variable_list each;
  // If they lie side by side.
  Tensor joined;

  // Calls find(a gradient of products, its first column, type) for each wanted one of the inputs
  // from `first` on, or once for all of them. Its result has a row for each column of those
  // products.
  void for_parameters(size_t first, const SavedInputs& inputs, variable_list& grads,
                      const auto& find) const {
    const auto dtype = [&](size_t i) {
      return each[i].defined() ? inputs.dtype_if_wanted(first + i) : std::nullopt;
    };
    bool is_alike = joined.defined() && dtype(0);
    for (size_t i = 1; i < each.size(); ++i) is_alike &= dtype(i) == dtype(0);
    const Tensor all = is_alike ? find(joined, 0, inputs.dtype(first)) : Tensor();
    for (size_t i = 0; i < each.size(); ++i) {
      if (!dtype(i)) continue;
      grads[first + i] = is_alike ? all.narrow(0, columns.starts[i], columns.widths[i])
                                  : find(each[i], columns.starts[i], inputs.dtype(first + i));
    }
  }
};

struct ProjectionsNode {
  // The tensors of the operator, two more that are saved, and what any adapters keep. In FP8,
  // the values and scales of the transposed input and weights take the place of that.
  static constexpr size_t kInput = 0, kWeights = 1, kBiases = 4, kHeadWeights = 7, kNormWeight = 11,
                          kNormBias = 12, kAdapters = 13, kJoined = 19, kNormalised = 20,
                          kKept = 21;

  static variable_list forward(AutogradContext* context, const Projections& args,
                               const Projections& to) {
    Adapters adapted = args.adapter_pass();
    const auto learns = [](const Tensor& x) { return requires_grad(x); };
    const bool passes_on =
        learns(to.layers.input) || learns(to.norm_weight) || learns(to.norm_bias);
    const bool weights_learn = std::ranges::any_of(to.layers.weights, learns) ||
                               std::ranges::any_of(to.adapters, learns, &Adapter::a);
    const bool in_fp8 = args.precision == Precision::Fp8;
    const Projections::Forward pass = args.forward(adapted, weights_learn, passes_on);
    variable_list saved = tensors_of(args);
    saved.push_back(pass.joined);
    if (args.second.copies) saved[kInput] = pass.results.back();
    if (!args.eps && (in_fp8 || !weights_learn)) saved[kInput].reset();
    // A checkpoint has just made it again, and holds it only for one layer.
    const bool keeps =
        !in_fp8 && args.eps && weights_learn && at::SavedTensorDefaultHooks::get_hooks();
    saved.push_back(keeps ? pass.input : Tensor());
    for (size_t i = 0; i < kMostProjections; ++i) {
      if (!passes_on) saved[kWeights + i].reset();
      saved[kBiases + i].reset();
    }
    if (adapted) {
      adapted.keep(saved, kAdapters);
      save_adapters(context, args.adapters);
    }
    if (in_fp8) {
      saved.insert(saved.end(), {pass.kept_input.values, pass.kept_input.scales,
                                 pass.kept_weights.values, pass.kept_weights.scales});
    }
    variable_list frozen;
    for (size_t i = 0; !passes_on && i < args.layers.count(); ++i) {
      const bool has_head_weight = i < Heads::kChanged && learns(tensors_of(to)[kHeadWeights + i]);
      if (!learns(to.layers.weights.at(i)) && !learns(to.layers.biases.at(i)) &&
          !to.adapters.at(i).learns() && !has_head_weight) {
        frozen.push_back(pass.results[i]);
      }
    }
    context->mark_non_differentiable(frozen);
    SavedInputs::save_tensors(context, std::move(saved), {kWeights, kWeights + 1, kWeights + 2});
    const Heads& heads = args.layers.heads;
    // One entry, since each costs the host. Compiled autograd takes the numbers as constants.
    context->saved_data["options"] = c10::ivalue::Tuple::create(
        {heads.size, heads.eps, heads.offset, heads.interleaved, args.eps, args.offset,
         args.centers, args.layers.weights[0].scalar_type(), in_fp8});
    context->set_materialize_grads(false);
    return pass.results;
  }

  static variable_list backward(AutogradContext* context, const SavedInputs& inputs,
                                const variable_list& upstream) {
    variable_list saved = inputs.tensors();
    const auto given = std::ranges::find_if(upstream, &Tensor::defined);
    if (given == upstream.end()) return {};
    const std::vector options = context->saved_data["options"].toTupleRef().elements().vec();
    const auto number = [&](size_t i) {
      return options[i].toSymFloat().guard_float(__FILE__, __LINE__);
    };
    Projections args = with_tensors(Projections{}, saved);
    Heads& heads = args.layers.heads;
    heads.size = options[0].toSymInt().guard_int(__FILE__, __LINE__);
    std::tie(heads.eps, heads.offset) = std::pair(number(1), number(2));
    heads.interleaved = options[3].toBool();
    if (!options[4].isNone()) args.eps = number(4);
    args.offset = number(5);
    args.centers = options[6].toBool();
    const auto dtype =
        static_cast<at::ScalarType>(options[7].toSymInt().guard_int(__FILE__, __LINE__));

    Adapters adapted(args.adapters);
    Quantized kept_input, kept_weights;
    if (options[8].toBool()) {
      args.precision = Precision::Fp8;
      kept_input = {saved[kKept], saved[kKept + 1], kTransposedInputGrain};
      kept_weights = {saved[kKept + 2], saved[kKept + 3]};
    } else if (saved.size() > kKept) {
      load_adapters(context, args.adapters);
      adapted = {args.adapters, at::TensorList(saved).slice(kKept), inputs, kAdapters};
    }

    const Backward pass{args,       adapted,        inputs,
                        upstream,   saved[kJoined], saved[kNormalised],
                        kept_input, kept_weights,   given->options().dtype(dtype)};
    const auto is_tracked = [](const Tensor& x) { return x.defined() && needs_formula(x); };
    if (std::ranges::any_of(upstream, is_tracked)) return pass.by_formula();
    const BackwardGuard guard(*given);
    return pass.run();
  }

 private:
  struct Backward {
    // With the tensors that were saved.
    const Projections& args;
    Adapters& adapted;
    const SavedInputs& inputs;
    const variable_list& upstream;
    const Tensor &joined, &normalised;
    const Quantized &kept_input, &kept_weights;
    // Of the products.
    at::TensorOptions options;

    Columns columns(bool is_padded) const {
      Columns found;
      const int64_t line = padded_to_lines(1, options.dtype().toScalarType()).expect_int();
      for (size_t i = 0; i < kMostProjections && inputs.is_given(kWeights + i); ++i) {
        found.add(inputs.shape(kWeights + i)[0].guard_int(__FILE__, __LINE__),
                  is_padded ? line : 1);
      }
      return found;
    }

    variable_list run() const {
      variable_list grads(inputs.count());
      const LayerGradients layers = through_heads(grads);
      const Tensor of_skip = upstream.size() > layers.each.size() ? upstream.back() : Tensor();
      if (std::ranges::none_of(layers.each, &Tensor::defined)) {
        return {inputs.needs_grad(kInput) ? of_skip : Tensor()};
      }
      const std::array wanted{kInput, kNormWeight, kNormBias};
      const bool passes_on =
          std::ranges::any_of(wanted, [&](size_t i) { return inputs.needs_grad(i); });

      layers.for_parameters(kBiases, inputs, grads,
                            [](const Tensor& grad, int64_t /*first*/, at::ScalarType dtype) {
                              return scaled_sum_to(grad, {}, {grad.sym_size(1)}, dtype);
                            });
      OptionalDtype of_input = args.eps ? options.dtype().toScalarType() : inputs.dtype(kInput);
      if (!passes_on) of_input.reset();
      Tensor rows = args.precision == Precision::Fp8 ? through_fp8_layers(layers, of_input, grads)
                                                     : through_layers(layers, of_input, grads);
      if (!passes_on) return grads;
      grads[kInput] = std::exchange(rows, {}).view_symint(inputs.shape(kInput));
      if (!args.eps) return grads;
      NormBackward norm{std::exchange(grads[kInput], {}), args.layers.input, args.norm_weight,
                        of_skip};
      norm.options = {*args.eps, args.offset, args.centers};
      for (size_t i = 0; i < wanted.size(); ++i) {
        norm.dtypes.at(i) = inputs.dtype_if_wanted(wanted.at(i));
      }
      const variable_list found = call(norm);
      for (size_t i = 0, next = 0; i < wanted.size(); ++i) {
        if (norm.dtypes.at(i)) grads[wanted.at(i)] = found[next++];
      }
      return grads;
    }

    // These two set the gradients of the parameters, and return that of the layers' input.
    Tensor through_layers(const LayerGradients& layers, OptionalDtype of_input,
                          variable_list& grads) const {
      Tensor input;
      layers.for_parameters(kWeights, inputs, grads,
                            [&](const Tensor& grad, int64_t /*first*/, at::ScalarType dtype) {
                              if (!input.defined()) input = as_rows(input_of_layers());
                              return run_gemm({.a = grad.t(), .b = input, .out_dtype = dtype});
                            });
      adapted.through_b(layers.each, of_input.has_value(), grads);
      if (adapted.wants_input())
        adapted.through_a(input.defined() ? input : input_of_layers(), grads);
      input.reset();
      if (!of_input) return {};
      const variable_list weights(args.layers.weights.begin(), args.layers.weights.end());
      return adapted.input_gradient(layers.each, weights, *of_input);
    }

    Tensor through_fp8_layers(const LayerGradients& layers, OptionalDtype of_input,
                              variable_list& grads) const {
      const c10::SymIntArrayRef shape = inputs.shape(kInput);
      const c10::SymInt rows = c10::multiply_integers(shape.slice(0, shape.size() - 1));
      variable_list parts = layers.joined.defined() ? variable_list{layers.joined} : layers.each;
      for (size_t i = 0; i < parts.size(); ++i) {
        if (!parts[i].defined())
          parts[i] = at::zeros_symint({rows, layers.columns.widths[i]}, options);
      }
      Fp8Gradients products(parts, bool{kept_input}, of_input.has_value());
      layers.for_parameters(kWeights, inputs, grads,
                            [&](const Tensor& grad, int64_t first, at::ScalarType dtype) {
                              return products.of_weights(kept_input, first, grad.size(1), dtype);
                            });
      return of_input ? products.of_input(kept_weights, args.layers.given_weights(), *of_input)
                      : Tensor();
    }

    Tensor input_of_layers() const {
      if (normalised.defined()) return normalised;
      return args.eps ? call(args.norm(options.dtype().toScalarType()))[0] : args.layers.input;
    }

    // It also sets the gradients of the heads' weights.
    LayerGradients through_heads(variable_list& grads) const {
      const Heads& heads = args.layers.heads;
      const Columns dense = columns(/*is_padded=*/false);
      LayerGradients layers{dense, {upstream.begin(), upstream.begin() + std::ssize(dense.widths)}};
      if (!heads.changes()) {
        for (Tensor& x : layers.each) {
          if (x.defined()) x = as_rows(heads.size > 0 ? x.transpose(1, 2).flatten(2) : x);
        }
        return layers;
      }
      const auto grad = [&](size_t i) {
        if (i >= dense.count()) return Tensor();
        if (upstream[i].defined()) return upstream[i];
        const c10::SymIntArrayRef shape = inputs.shape(kInput);
        return at::zeros_symint({shape[0], dense.widths[i] / heads.size, shape[1], heads.size},
                                options);
      };
      HeadsBackward step{grad(0), grad(1), grad(2), {}, {}, {}, heads};
      if (heads.normalises()) {
        const Columns padded = columns(/*is_padded=*/true);
        step.q_input = padded.part_of(joined, 0, heads.size);
        step.k_input = padded.part_of(joined, 1, heads.size);
        if (inputs.needs_grad(kHeadWeights) || inputs.needs_grad(kHeadWeights + 1)) {
          step.weight_dtype =
              c10::promoteTypes(inputs.dtype(kHeadWeights), inputs.dtype(kHeadWeights + 1));
        }
      }
      const variable_list found = call(step);
      layers.joined = as_rows(found[0]);
      for (size_t i = 0; i < dense.count(); ++i) {
        if (!upstream[i].defined()) continue;
        layers.each[i] = dense.part_of(layers.joined, i, 0);
        if (i < Heads::kChanged && inputs.needs_grad(kHeadWeights + i)) {
          grads[kHeadWeights + i] = found[1][static_cast<int64_t>(i)];
        }
      }
      return layers;
    }

    // What was not saved comes as zeros. The layers then give only the derivatives, and the values
    // before a norm of the heads are those that were kept.
    variable_list by_formula() const {
      variable_list leading = tensors_of(args);
      if (kept_input && !args.eps) {
        leading[kInput] = restored_input(kept_input, inputs, options.dtype().toScalarType());
      }
      for (size_t i = kInput; i < kHeadWeights; ++i) {
        if (leading[i].defined() || !inputs.is_given(i)) continue;
        leading[i] = inputs.zeros_for(i, options.dtype(inputs.dtype(i)));
        if (i < kBiases) leading[i] = leading[i].to(options);
      }
      const Columns padded = columns(/*is_padded=*/true);
      Projections kept = args;
      for (size_t i = 0; i < kMostAdapters; ++i)
        kept.adapters.at(i) = adapted.for_formula(i, leading);
      return gradients_by_formula(leading, inputs, upstream, [&](const variable_list& tensors) {
        const Projections linked = with_tensors(kept, tensors);
        const Tensor& input = linked.layers.input;
        const Tensor x = args.eps ? call(linked.norm(options.dtype().toScalarType()))[0] : input;
        variable_list results;
        for (size_t i = 0; i < padded.count(); ++i) {
          Tensor y = linked.layers.layer(x, i, linked.adapters.at(i));
          if (joined.defined()) y = y.sub(y.detach()).add(padded.part_of(joined, i, 0));
          results.push_back(linked.layers.cut_into_heads(y, i));
        }
        results.push_back(input);
        return results;
      });
    }
  };
};

}  // namespace

variable_list Projections::differentiate(const Projections& to) const {
  return OperatorFunction<ProjectionsNode>::record(*this, to);
}

}  // namespace torch_ext::ops
