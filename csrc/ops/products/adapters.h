// LoRA's adapters. Each is cut at its thin product, input @ a.T, and the rest is a term of its
// layer's own product. The backward pass is cut in the same place.
#pragma once

#include <span>

#include "kernels/lora/limits.h"
#include "ops/products/gemm_operator.h"
#include "ops/products/segments.h"

namespace torch_ext::ops {

inline constexpr int64_t kRankStep = lora::kRankStep;

// It adds scale * dropout(input) @ a.T @ b.T.
struct Adapter {
  TensorOrNone a, b;  // [r, K] and [N, r]
  double scale = 1, dropout = 0;
  // No arguments: what a forward pass drew and computed, which the formula then takes too.
  Tensor mask, thin;

  static auto fields(auto& x) { return std::tie(x.a, x.b, x.scale, x.dropout); }
  // The same in a schema, with this after each name.
  static std::string schema(const char* suffix);

  explicit operator bool() const { return a.defined(); }
  bool learns() const { return a.defined() && (a.requires_grad() || b.requires_grad()); }
  void check(const char* op, const Tensor& input, const Tensor& weight) const;
  void autocast();

  Tensor scaled_b(at::ScalarType dtype) const;
  // In differentiable operators. `last` has the rest of the epilogue.
  Tensor added_to(const Tensor& sum, const Tensor& input, GemmArgs last = {}) const;
};

inline constexpr size_t kMostAdapters = lora::kMostAdapters;
using PerLayer = std::array<Adapter, kMostAdapters>;

auto adapter_fields(auto& each) {
  return std::tuple_cat(Adapter::fields(each[0]), Adapter::fields(each[1]),
                        Adapter::fields(each[2]));
}
std::string adapters_schema();

// Their numbers, for a node that saves their tensors as it does its others.
void save_adapters(AutogradContext* context, std::span<const Adapter> each);
void load_adapters(AutogradContext* context, std::span<Adapter> each);

// A reentrant checkpoint may run one of its passes unfused, so masks are drawn as the program
// draws them. One layer that is cut in two has one mask for both parts.
enum class Draw : uint8_t { InOrder, LastFirst, Once };

// One pass through the adapters of layers that share their input. Some layers may have none.
class Adapters {
 public:
  explicit Adapters(std::span<const Adapter> each);
  explicit operator bool() const;
  bool drops() const;

  void forward(const Tensor& input, Draw draw = Draw::InOrder);
  // With `share`, all have the same first factor, as one launch needs them.
  Terms terms(bool share = false) const;
  // Appends kKept tensors. The packed copies stand for the adapters' own, from `first` on in
  // `saved`, since each saved tensor costs a checkpoint's host.
  static constexpr size_t kKept = 3 + kMostAdapters;
  void keep(variable_list& saved, size_t first) const;

  // For the backward pass. The node's inputs from `first` on are each adapter's a and b, and
  // `numbers` have the rest.
  Adapters(std::span<const Adapter> numbers, at::TensorList kept, const SavedInputs& inputs,
           size_t first);
  // With what the forward pass kept. Its a and b go into `inputs` too.
  Adapter for_formula(size_t layer, variable_list& inputs) const;
  bool is_wanted() const { return wants(0) || wants(1); }
  bool wants_input() const { return wants(0); }
  // First, from the gradients of the layers' products, where an unused one is undefined.
  void through_b(const variable_list& of_layers, bool passes_on, variable_list& grads);
  // Then these, in any order. `input` is needed if wants_input().
  void through_a(const Tensor& input, variable_list& grads) const;
  // What a lone layer's input gets, as a term of its product. Not with dropout.
  Terms terms_of_gradient() const;
  // The whole of that gradient, with the layers' own part. It also serves without adapters.
  Tensor input_gradient(const variable_list& of_layers, at::TensorList weights,
                        at::ScalarType dtype) const;

  // As _thin_products runs it. The pass then has its tensors.
  variable_list multiply(const Tensor& input, Draw draw);

 private:
  bool has(size_t layer) const { return ranks_[layer].has_value(); }
  void add(const std::optional<c10::SymInt>& rank, const c10::SymInt& rows);
  // Each adapter has these columns of the thin product. They start on a vector.
  Tensor own(const Tensor& x, int64_t dim, size_t layer, bool is_padded = true) const;
  Tensor b_of(size_t layer) const;
  Tensor dropped(const Tensor& input, size_t layer) const;
  void pack();
  void pack_cuda() const;
  // The layers that have an adapter, in the order of their masks.
  c10::SmallVector<size_t, kMostAdapters> in_order(Draw draw) const;
  bool wants(size_t factor) const;
  OptionalDtype dtype_if_wanted(size_t layer, size_t factor) const;

  c10::SmallVector<Adapter, kMostAdapters> each_;
  c10::SmallVector<std::optional<c10::SymInt>, kMostAdapters> ranks_;
  // In the backward pass: whether each adapter's layer has a gradient.
  std::array<bool, kMostAdapters> is_used_{};
  // Where each adapter's columns start, and its rows of b_. They end with the totals.
  c10::SmallVector<c10::SymInt, kMostAdapters + 1> cols_{0}, rows_{0};
  // In the products' type: all a, one below the other, and all scale * b, along a diagonal.
  Tensor a_, b_;
  Tensor thin_, thin_grad_;
  const SavedInputs* inputs_ = nullptr;
  size_t first_ = 0;
};

}  // namespace torch_ext::ops
