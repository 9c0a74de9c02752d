// Schemas, checks, formulas and autograd of rms_norm and layer_norm.
#include "ops/rows/norm.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>

namespace torch_ext::ops {
namespace {

enum NormInput : uint8_t { kInput, kWeight, kBias, kResidual };

// In the type that it is computed in.
struct Normalised {
  Tensor values, scale;

  Normalised(const Tensor& x, const NormOptions& options) : values(widened(x)) {
    if (options.centers) values = values - values.mean(-1, true);
    scale = (values.square().mean(-1, true) + options.eps).rsqrt();
    values = values * scale;
  }
};

Tensor weighted(const Tensor& x, const Tensor& weight, const NormOptions& options) {
  return weight.defined() ? x * (weight.to(x.scalar_type()) + options.offset) : x;
}

bool runs_kernel(const Tensor& input) {
  return !input.is_meta() && input.numel() > 0 &&
         (input.is_cpu() || can(input.device(), Ability::Run));
}

variable_list contiguous(variable_list tensors) {
  for (Tensor& x : tensors) x = x.contiguous();
  return tensors;
}

struct NormNode {
  static variable_list forward(AutogradContext* context, const Norm& args, const Norm& /*to*/) {
    variable_list outputs = args.made != nullptr ? *args.made : args.call_without_needless_copy();
    const bool is_new = args.residual.defined() || args.second.copies;
    context->save_for_backward({is_new ? outputs[1] : args.input, args.weight});
    context->saved_data["eps"] = args.options.eps;
    context->saved_data["offset"] = args.options.offset;
    context->saved_data["centers"] = args.options.centers;
    context->set_materialize_grads(false);
    return outputs;
  }

  static variable_list backward(AutogradContext* context, const SavedInputs& inputs,
                                const variable_list& upstream) {
    const variable_list saved = context->get_saved_variables();
    NormBackward args{
        upstream[0],
        saved[0],
        saved[1],
        upstream.size() > 1 ? upstream[1] : Tensor(),
        {saved_number(context, "eps").value_or(0), saved_number(context, "offset").value_or(0),
         context->saved_data["centers"].toBool()}};
    variable_list grads(NormBackward::kGradients);
    if (!args.grad.defined()) {
      for (const size_t i : {kInput, kResidual}) {
        if (inputs.needs_grad(i)) grads[i] = args.sum_grad;
      }
      return grads;
    }
    for (size_t i = 0; i < grads.size(); ++i) args.dtypes.at(i) = inputs.dtype_if_wanted(i);
    const bool shares = args.dtypes[kInput] && args.dtypes[kInput] == args.dtypes[kResidual];
    if (shares) args.dtypes[kResidual].reset();
    const bool by_formula = needs_formula(args.grad) || has_tangent(args) ||
                            (args.sum_grad.defined() && needs_formula(args.sum_grad));
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const variable_list found = by_formula ? args.unfused() : call_below_autograd(args);
    for (size_t i = 0, next = 0; i < grads.size(); ++i) {
      if (args.dtypes.at(i)) grads[i] = found[next++];
    }
    if (shares) grads[kResidual] = grads[kInput];
    return grads;
  }
};

// NOLINTBEGIN(bugprone-easily-swappable-parameters): as in the schemas.
Tensor layer_norm(const Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias,
                  double eps, double offset) {
  return call(Norm{input, weight, bias, {}, {eps, offset, true}})[0];
}

Tensor rms_norm(const Tensor& input, const OptionalTensor& weight, double eps, double offset) {
  return call(Norm{input, weight, {}, {}, {eps, offset, false}})[0];
}

std::tuple<Tensor, Tensor> with_sum(Norm args) {
  const c10::SymIntArrayRef shape = args.input.sym_sizes();
  check_broadcasts_to(args.options.centers ? "layer_norm" : "rms_norm", {"residual", args.residual},
                      shape);
  if (args.residual.dim() == 0 && is_floating(args.residual.scalar_type())) {
    args.residual = args.residual.to(args.input.scalar_type());
  }
  if (!TORCH_GUARD_OR_FALSE(c10::sym_equals(args.residual.sym_sizes(), shape))) {
    args.residual = args.residual.expand_symint(shape);
  }
  const variable_list outputs = call(args);
  return {outputs[0], outputs[1]};
}

std::tuple<Tensor, Tensor> layer_norm_of_sum(const Tensor& input, const OptionalTensor& weight,
                                             const OptionalTensor& bias, double eps, double offset,
                                             const Tensor& residual) {
  return with_sum({input, weight, bias, residual, {eps, offset, true}});
}

std::tuple<Tensor, Tensor> rms_norm_of_sum(const Tensor& input, const OptionalTensor& weight,
                                           double eps, double offset, const Tensor& residual) {
  return with_sum({input, weight, {}, residual, {eps, offset, false}});
}
// NOLINTEND(bugprone-easily-swappable-parameters)

}  // namespace

ResultSpec Norm::check() const {
  const char* op = options.centers ? "layer_norm" : "rms_norm";
  const Named first{"input", input};
  check_floating(op, "input", input.scalar_type());
  TORCH_CHECK(input.dim() > 0, op, ": expected input of shape [..., width], got []");
  for (const Named other : {Named{"weight", weight}, {"bias", bias}, {"residual", residual}}) {
    if (!other.tensor.defined()) continue;
    check_same_device(op, other, first);
    check_floating(op, other.name, other.tensor.scalar_type());
    check_shape(op, other,
                input.sym_sizes().slice(&other.tensor == &residual ? 0 : input.dim() - 1));
  }
  TORCH_CHECK(options.eps >= 0 && std::isfinite(options.eps), op,
              ": expected a finite eps of at least 0, got ", options.eps);
  TORCH_CHECK(std::isfinite(options.offset), op, ": expected a finite offset, got ",
              options.offset);
  TORCH_CHECK(weight.defined() || options.offset == 0, op, ": expected a weight beside offset ",
              options.offset, ", got None");
  if (dtype) check_floating(op, "dtype", *dtype);
  const at::ScalarType own = input.scalar_type();
  return {c10::SymDimVector(input.sym_sizes()),
          residual.defined() ? c10::promoteTypes(own, residual.scalar_type()) : own};
}

variable_list Norm::unfused() const {
  const Tensor sum = residual.defined() ? input + residual : input;
  Tensor result = weighted(Normalised(sum, options).values, weight, options);
  if (bias.defined()) result = result + bias.to(result.scalar_type());
  variable_list outputs{result.to(dtype.value_or(sum.scalar_type()))};
  if (gives_pair()) outputs.push_back(residual.defined() ? sum : sum.clone());
  return contiguous(outputs);
}

variable_list Norm::run() const {
  const auto [shape, of_sum] = check();
  if (!input.is_meta() && !runs_kernel(input)) return unfused();
  variable_list outputs{at::empty_symint(shape, input.options().dtype(dtype.value_or(of_sum)))};
  if (gives_pair()) outputs.push_back(at::empty_symint(shape, input.options().dtype(of_sum)));
  if (input.is_cpu()) norm_cpu(*this, outputs);
  if constexpr (kHasCuda) {
    if (input.is_cuda()) norm_cuda(*this, outputs);
  }
  return outputs;
}

Norm Norm::without_needless_copy() const {
  Norm alone = *this;
  if (!second.copies) alone.second = {};
  return alone;
}

variable_list Norm::call_without_needless_copy() const {
  variable_list outputs = call(without_needless_copy());
  if (gives_pair() && outputs.size() == 1) outputs.push_back(input);
  return outputs;
}

variable_list Norm::differentiate(const Norm& to) const {
  return OperatorFunction<NormNode>::record(*this, to);
}

variable_list NormBackward::unfused() const {
  const auto [n, scale] = Normalised(input, options);
  const Tensor upstream = grad.to(n.scalar_type());
  Tensor of_input;
  if (dtypes[kInput] || dtypes[kResidual]) {
    const Tensor g = weighted(upstream, weight, options);
    const auto mean = [](const Tensor& x) { return x.mean(-1, true); };
    of_input = g - n * mean(g * n);
    of_input = scale * (options.centers ? of_input - mean(g) : of_input);
    if (sum_grad.defined()) of_input = of_input + sum_grad;
  }
  const auto over_rows = [](const Tensor& x) { return as_rows(x).sum(0); };
  variable_list grads;
  if (const auto dtype = dtypes[kInput]) grads.push_back(of_input.to(*dtype));
  if (const auto dtype = dtypes[kWeight]) grads.push_back(over_rows(upstream * n).to(*dtype));
  if (const auto dtype = dtypes[kBias]) grads.push_back(over_rows(upstream).to(*dtype));
  if (const auto dtype = dtypes[kResidual]) grads.push_back(of_input.to(*dtype));
  return grads;
}

variable_list NormBackward::run() const {
  if (!input.is_meta() && !runs_kernel(input)) return contiguous(unfused());
  variable_list grads(kGradients);
  for (size_t i = 0; i < kGradients; ++i) {
    const int64_t summed = i == kWeight || i == kBias ? input.dim() - 1 : 0;
    if (const auto dtype = dtypes.at(i)) {
      grads[i] = at::empty_symint(input.sym_sizes().slice(summed), input.options().dtype(dtype));
    }
  }
  if (input.is_cpu()) norm_backward_cpu(*this, grads);
  if constexpr (kHasCuda) {
    if (input.is_cuda()) norm_backward_cuda(*this, grads);
  }
  std::erase_if(grads, [](const Tensor& x) { return !x.defined(); });
  return grads;
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  const std::string options = "float eps, float offset, bool centers";
  define_operator(library, c10::str("_norm(", Norm::kSchema, ") -> Tensor[]"));
  implement_with_formula<Norm>(library);
  define_step<NormBackward>(
      library, "(Tensor grad, Tensor input, Tensor? weight, Tensor? sum_grad, " + options +
                   ", ScalarType? input_dtype, ScalarType? weight_dtype, ScalarType? bias_dtype, "
                   "ScalarType? residual_dtype) -> Tensor[]");

  const std::string of_rms =
      "(Tensor input, Tensor? weight=None, *, float eps=1e-06, float offset=0.0";
  const std::string of_layer =
      "(Tensor input, Tensor? weight=None, Tensor? bias=None, *, float eps=1e-05, float offset=0.0";
  const std::string with_residual = ", Tensor residual) -> (Tensor, Tensor)";
  define_composite<rms_norm>(library, "rms_norm", of_rms + ") -> Tensor");
  define_composite<rms_norm_of_sum>(library, "rms_norm.residual", of_rms + with_residual);
  define_composite<layer_norm>(library, "layer_norm", of_layer + ") -> Tensor");
  define_composite<layer_norm_of_sum>(library, "layer_norm.residual", of_layer + with_residual);
}

}  // namespace torch_ext::ops
