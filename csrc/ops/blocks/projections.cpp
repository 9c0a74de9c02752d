// Layers that share their input, as q, k and v do. The input's gradient is one product with a
// segment of K for each layer, and autocast casts and saves the input once. Only the graphs that
// convert runs call it, and nothing stores those.
#include <ATen/TensorSubclassLikeUtils.h>

#include "ops/blocks/block.h"
#include "ops/common/layer_checks.h"
#include "ops/products/segments.h"
#include "ops/splitk/operator.h"

namespace torch_ext::ops {
namespace {

struct Projections {
  static constexpr const char* kName = "_projections";
  static constexpr size_t kMost = 3;
  Tensor input;
  std::array<TensorOrNone, kMost> weights, biases;

  static auto fields(auto& x) {
    return std::tie(x.input, x.weights[0], x.weights[1], x.weights[2], x.biases[0], x.biases[1],
                    x.biases[2]);
  }

  // Each product checks its own arguments.
  variable_list unfused() const {
    variable_list results;
    for (size_t i = 0; i < kMost && weights.at(i).defined(); ++i) {
      results.push_back(
          run_gemm({.a = input, .b = weights.at(i).t(), .bias = as_optional(biases.at(i))}));
    }
    return results;
  }
};

struct ProjectionsNode {
  static constexpr size_t kInput = 0, kWeights = 1, kBiases = kWeights + Projections::kMost;

  static variable_list forward(AutogradContext* context, const Projections& args,
                               const Projections& to) {
    variable_list saved(kBiases);
    for (size_t i = 0; i < Projections::kMost; ++i) {
      if (to.input.requires_grad()) saved[kWeights + i] = args.weights.at(i);
      if (requires_grad(to.weights.at(i))) saved[kInput] = args.input;
    }
    SavedInputs::save_tensors(context, std::move(saved), {kWeights, kWeights + 1, kWeights + 2});
    context->set_materialize_grads(false);
    return args.unfused();
  }

  static variable_list backward(AutogradContext* context, const SavedInputs& inputs,
                                const variable_list& upstream) {
    const variable_list saved = inputs.tensors();
    variable_list grads(inputs.count()), rows, weights;
    const auto given = std::ranges::find_if(upstream, &Tensor::defined);
    if (given == upstream.end()) return grads;
    const BackwardGuard guard(*given);
    for (size_t i = 0; i < upstream.size(); ++i) {
      if (!upstream[i].defined()) continue;
      const Tensor& grad = rows.emplace_back(as_rows(upstream[i]));
      weights.push_back(saved[kWeights + i]);
      if (const auto dtype = inputs.dtype_if_wanted(kWeights + i)) {
        grads[kWeights + i] =
            run_gemm({.a = grad.t(), .b = as_rows(saved[kInput]), .out_dtype = dtype});
      }
      if (const auto dtype = inputs.dtype_if_wanted(kBiases + i)) {
        grads[kBiases + i] = scaled_sum_to(grad, {}, inputs.shape(kBiases + i), *dtype);
      }
    }
    if (const auto dtype = inputs.dtype_if_wanted(kInput)) {
      grads[kInput] = sum_of(rows, weights, *dtype).view_symint(inputs.shape(kInput));
    }
    return grads;
  }

 private:
  // The sum of grads[i] @ weights[i].
  static Tensor sum_of(variable_list grads, variable_list weights, at::ScalarType dtype) {
    const auto is_apart = [](const Tensor& x) {
      return needs_formula(x) || at::isTensorSubclassLike(x) || x.is_meta() ||
             x.size(1) * x.element_size() % kVectorBytes != 0;
    };
    Tensor sum;
    if (grads.size() == 1 || std::ranges::any_of(grads, is_apart)) {
      for (size_t i = 0; i < grads.size(); ++i) {
        sum = run_gemm({.a = grads[i],
                        .b = weights[i],
                        .scaling = {.c = as_optional(sum)},
                        .out_dtype = dtype});
      }
      return sum;
    }
    sum = at::empty({grads[0].size(0), weights[0].size(1)}, grads[0].options().dtype(dtype));
    for (Tensor& x : grads) {
      const bool is_aligned = x.storage_offset() * x.element_size() % kVectorBytes == 0;
      if (!is_aligned || !x.is_contiguous()) x = x.clone(at::MemoryFormat::Contiguous);
    }
    for (Tensor& x : weights) x = x.t();
    multiply_segments({grads, weights}, sum);
    return sum;
  }
};

variable_list project_to(const Projections& args, const Projections& to) {
  const bool is_plain = tracks_gradient(args) && !has_tangent(args);
  return is_plain ? OperatorFunction<ProjectionsNode>::record(args, to) : args.unfused();
}

variable_list project(const Projections& args) { return project_to(args, args); }

variable_list project_with_autocast(Projections args) {
  const c10::impl::ExcludeDispatchKeyGuard once(c10::autocast_dispatch_keyset);
  Projections to = args;
  autocast_pair(args.input, to.input);
  for (size_t i = 0; i < Projections::kMost && args.weights.at(i).defined(); ++i) {
    autocast_pair(args.weights.at(i), to.weights.at(i));
    OptionalTensor bias = as_optional(args.biases.at(i));
    autocast_addend(bias, args.input.device().type());
    autocast_bias_for_cublas(bias, args.input);
    to.biases.at(i) = args.biases.at(i) = bias;
  }
  return project_to(args, to);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  using enum c10::DispatchKey;
  library.def(
      "_projections(Tensor input, Tensor? weight0, Tensor? weight1, Tensor? weight2, "
      "Tensor? bias0, Tensor? bias1, Tensor? bias2) -> Tensor[]");
  implement_packed<Projections, project>(library, CompositeImplicitAutograd);
  implement_packed<Projections, project_with_autocast>(library, AutocastCUDA);
  implement_packed<Projections, project_with_autocast>(library, AutocastCPU);
}

}  // namespace torch_ext::ops
