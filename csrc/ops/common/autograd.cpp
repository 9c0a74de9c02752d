#include "ops/common/autograd.h"

#include <ATen/OpMathType.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/zeros.h>

#include "ops/common/dequantized.h"

namespace torch_ext::ops {
namespace {

// Only then can a backward pass find its node, and so its inputs' edges.
bool is_run_by_engine() { return torch::autograd::get_current_node() != nullptr; }

bool is_view_of_leaf(const Tensor& x) {
  if (!x.defined() || !x.is_view() || x.key_set().has_any(at::kTensorSubclassLike)) return false;
  const at::TensorBase& base = x._base();
  return base.is_leaf() && base.requires_grad() == x.requires_grad() && base.dim() == x.dim() &&
         base.dtype() == x.dtype() && base.is_contiguous() && base.is_alias_of(x);
}

}  // namespace

// Plain values, which compiled autograd can trace: a list of the sizes, and a string, which costs
// the host less, of each rank plus 1 (0 if absent) and dtype.
void SavedInputs::save(AutogradContext* context, std::initializer_list<OptionalTensor> inputs) {
  std::string kinds;
  c10::SmallVector<c10::SymInt, 12> sizes;
  for (const OptionalTensor& input : inputs) {
    kinds.push_back(static_cast<char>(given(input) ? input->dim() + 1 : 0));
    if (!given(input)) continue;
    kinds.push_back(static_cast<char>(input->scalar_type()));
    sizes.append(input->sym_sizes().begin(), input->sym_sizes().end());
  }
  context->saved_data.reserve(4);
  context->saved_data["kinds"] = std::move(kinds);
  context->saved_data["sizes"] = c10::SymIntArrayRef(sizes);
}

SavedInputs::SavedInputs(AutogradContext* context) : context_(context) {
  const std::string kinds = context->saved_data["kinds"].toStringRef();
  const auto sizes = context->saved_data["sizes"].toSymIntVector();
  auto size = sizes.begin();
  // Autograd numbers only the tensors that were given.
  size_t edge = 0;
  for (auto kind = kinds.begin(); kind != kinds.end();) {
    Input& input = inputs_.emplace_back();
    const int64_t rank = static_cast<unsigned char>(*kind++) - 1;
    if (rank < 0) continue;
    input = {context->needs_input_grad(edge), static_cast<at::ScalarType>(*kind++),
             c10::SymDimVector(size, size + rank), edge};
    size += rank;
    ++edge;
  }
}

// "views" has, for each: its position, its rank, its offset in the leaf, its sizes and its strides.
void SavedInputs::save_tensors(AutogradContext* context, variable_list tensors,
                               std::initializer_list<size_t> weights) {
  c10::SmallVector<int64_t, 24> views;
  for (const size_t i : weights) {
    if (save_recipe(tensors[i], i, context->saved_data)) {
      context->saved_data["recipes"] = true;
      tensors[i].reset();
    }
    // A hook decides for itself what stays, and that of a checkpoint must get the same shapes
    // twice.
    if (!is_view_of_leaf(tensors[i]) || at::SavedTensorDefaultHooks::get_hooks()) continue;
    const Tensor view = std::exchange(tensors[i], Tensor(tensors[i]._base()));
    views.append(
        {static_cast<int64_t>(i), view.dim(), view.storage_offset() - tensors[i].storage_offset()});
    views.append(view.sizes().begin(), view.sizes().end());
    views.append(view.strides().begin(), view.strides().end());
  }
  if (!views.empty()) context->saved_data["views"] = c10::IntArrayRef(views);
  context->save_for_backward(std::move(tensors));
}

Tensor SavedInputs::weight(const variable_list& tensors, size_t i) const {
  return tensors[i].defined() ? tensors[i] : made_again(i, context_->saved_data);
}

variable_list SavedInputs::tensors(bool makes_again) const {
  variable_list tensors = context_->get_saved_variables();
  if (makes_again && context_->saved_data.count("recipes") > 0) {
    for (size_t i = 0; i < tensors.size(); ++i) tensors[i] = weight(tensors, i);
  }
  const auto entry = context_->saved_data.find("views");
  if (entry == context_->saved_data.end()) return tensors;
  const auto views = entry->second.toSymIntVector();
  for (c10::SymIntArrayRef rest = views; !rest.empty();) {
    const int64_t i = rest[0].guard_int(__FILE__, __LINE__);
    const int64_t rank = rest[1].guard_int(__FILE__, __LINE__);
    const Tensor leaf = tensors[i].contiguous();
    tensors[i] = leaf.as_strided_symint(rest.slice(3, rank), rest.slice(3 + rank, rank),
                                        leaf.sym_storage_offset() + rest[2]);
    // Otherwise second derivatives still reach the leaf, though not through the caller's view.
    if (is_run_by_engine()) tensors[i] = in_place_of(i, tensors[i]);
    rest = rest.slice(3 + 2 * rank);
  }
  return tensors;
}

Tensor SavedInputs::in_place_of(size_t input, const Tensor& values) const {
  const std::optional<size_t> number = inputs_[input].edge;
  if (!c10::GradMode::is_enabled() || !number) return values;
  if (values.requires_grad() && !is_run_by_engine()) return values;
  TORCH_CHECK(is_run_by_engine(),
              "torch_ext: expected autograd's own engine to run a block's "
              "backward pass with create_graph=True, got compiled autograd or a direct call");
  Tensor linked = values.detach();
  const auto& edge = torch::autograd::get_current_node()->next_edge(*number);
  if (edge.is_valid()) torch::autograd::impl::set_gradient_edge(linked, edge);
  return linked;
}

Tensor SavedInputs::zeros_for(size_t input, const at::TensorOptions& options) const {
  return in_place_of(input, at::zeros({}, options).expand_symint(shape(input)));
}

BroadcastDims::BroadcastDims(c10::SymIntArrayRef full, c10::SymIntArrayRef shape, int64_t rank) {
  const auto leading = static_cast<int64_t>(full.size() - shape.size());
  for (int64_t d = 0; d < rank; ++d) {
    if ((d < leading || is_known_one(shape[d - leading])) && !is_known_one(full[d])) {
      summed.push_back(d);
      summed_size *= full[d];
    } else {
      kept.push_back(d);
    }
  }
}

Tensor expand_gradient_to(const Tensor& x, c10::SymIntArrayRef shape) {
  // Autograd copies a view that repeats elements, but would keep any other as it is.
  const Tensor expanded = x.expand_symint(shape);
  return TORCH_GUARD_OR_FALSE(expanded.sym_numel().sym_eq(x.sym_numel())) ? expanded.clone()
                                                                          : expanded;
}

Tensor sum_of_products(const Tensor& grad, const Tensor& x) {
  if (!x.defined()) return {};
  const auto compute = at::toOpMathType(c10::promoteTypes(grad.scalar_type(), x.scalar_type()));
  // A 0-d operand takes no part in type promotion, hence the extra dimension.
  return grad.to(compute).unsqueeze(0).mul(x.unsqueeze(0)).sum();
}

Tensor as_gradient_of(const Tensor& factor, const Tensor& sum) {
  if (!sum.defined()) return factor.new_zeros_symint(factor.sym_sizes());
  return sum.to(factor.options()).view_symint(factor.sym_sizes());
}

}  // namespace torch_ext::ops
