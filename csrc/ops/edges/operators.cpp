// Schemas and argument checks of the edge operators.
#include "ops/edges/operators.h"

#include "kernels/reduce/edges/edges.h"
#include "ops/edges/grouping.h"
#include "ops/reduce/layout.h"

namespace torch_ext::ops {
namespace {

void check_weights(const char* caller, const Tensor& weights, Named x, int64_t dim,
                   at::ScalarType dtype, const c10::SymInt& edges) {
  check_same_device(caller, {"weights", weights}, x);
  const at::ScalarType own = weights.scalar_type();
  const bool fits = own == dtype || (is_floating(dtype) && is_floating(own) && own != at::kDouble);
  TORCH_CHECK(fits, caller, ": expected weights to be ",
              dtype == at::kDouble ? "floating"
              : is_floating(dtype) ? "float16, bfloat16 or float32"
                                   : dtype_name(dtype),
              " beside x of ", dtype_name(dtype), ", got ", dtype_name(own));
  const bool has_heads = weights.dim() == 2 && dim + 1 < x.tensor.dim();
  TORCH_CHECK((weights.dim() == 1 || has_heads) && expect_equal(weights.sym_size(0), edges) &&
                  (!has_heads || expect_equal(weights.sym_size(1), x.tensor.sym_size(dim + 1))),
              caller, ": expected weights of shape [", edges, "], or [", edges,
              ", heads] where x has the heads after dim ", dim, ", got ", weights.sym_sizes(),
              " beside ", x.name, " of shape ", x.tensor.sym_sizes());
}

// `values` is x, or the gradient of the result. Returns `dim` counted from the front.
int64_t check_edges(const char* caller, const Edges& edges, Named values, at::ScalarType dtype,
                    const c10::SymInt& sources, const c10::SymInt& count) {
  const int64_t dim = check_dim(caller, edges.dim, values);
  if (edges.index.defined()) check_indices(caller, {"index", edges.index}, values);
  const c10::SymInt size = edges.size(sources);
  if (edges.weights.defined()) check_weights(caller, edges.weights, values, dim, dtype, size);
  TORCH_CHECK(edges.offsets.defined() != edges.targets.defined() &&
                  (edges.offsets.defined() || !edges.ends.defined()),
              caller, ": expected either offsets, with or without ends, or targets");
  if (edges.offsets.defined()) {
    const c10::SymInt found = check_offsets(caller, edges.offsets, edges.ends, values);
    TORCH_CHECK(expect_equal(found, count), caller, ": expected offsets of ", count,
                " segments, got ", found);
    return dim;
  }
  check_indices(caller, {"targets", edges.targets}, values);
  TORCH_CHECK(expect_equal(edges.targets.sym_size(0), size), caller,
              ": expected targets to have one entry for each of the ", size, " edges, got ",
              edges.targets.sym_size(0));
  TORCH_SYM_CHECK(count.sym_ge(0), caller, ": expected a count of at least 0, got ", count);
  return dim;
}

// is_read(i) says whether an entry counts.
template <class IsRead>
void validate_entries(const char* caller, Named indices, int64_t size, IsRead is_read) {
  const Tensor host = indices.tensor.to(at::kCPU, at::kLong).contiguous();
  const int64_t* entry = host.const_data_ptr<int64_t>();
  for (int64_t i = 0, entries = host.numel(); i < entries; ++i) {
    TORCH_CHECK(reduce::is_within(entry[i], size) || !is_read(i), caller, ": expected ",
                indices.name, " in [0, ", size, "), got ", indices.name, "[", i, "] = ", entry[i]);
  }
}

constexpr auto kOnlyAllocate = [](const auto& args) { return args.empty_result(); };

}  // namespace

Tensor EdgeReduce::empty_result() const {
  const auto dtype = check_reduction(caller(), x, op, initial, empty_value, out_dtype).dtype;
  const int64_t dim = check_dim(caller(), edges.dim, {"x", x});
  check_edges(caller(), edges, {"x", x}, x.scalar_type(), x.sym_size(dim), count);
  return empty_with_size(x, dim, count, dtype);
}

Tensor EdgeGradient::empty_result() const {
  const char* caller = "_edge_gradient";
  check_floating(caller, "grad", grad.scalar_type());
  check_floating(caller, "dtype", dtype);
  parse_op(caller, op);  // It refuses an unknown one.
  TORCH_CHECK(!is_arg(op), caller, ": expected an op with a gradient, got ", op);
  const int64_t dim = check_dim(caller, edges.dim, {"grad", grad});
  check_edges(caller, edges, {"grad", grad}, dtype, sources, grad.sym_size(dim));
  TORCH_CHECK(x.defined() || (is_linear(op) && !of_weights), caller, ": expected x for op ", op);
  TORCH_CHECK(edges.weights.defined() || !of_weights, caller, ": expected weights");
  if (x.defined()) {
    check_same_device(caller, {"x", x}, {"grad", grad});
    bool matches = x.scalar_type() == dtype && x.dim() == grad.dim();
    for (int64_t d = 0; matches && d < x.dim(); ++d)
      matches = expect_equal(x.sym_size(d), d == dim ? sources : grad.sym_size(d));
    TORCH_CHECK(matches, caller, ": expected x of ", dtype_name(dtype), " with ", sources,
                " rows like those of grad, got shape ", x.sym_sizes());
  }
  if (of_weights) return at::empty_symint(edges.weights.sym_sizes(), edges.weights.options());
  return empty_with_size(grad, dim, sources, dtype);
}

Tensor TakeRows::empty_result() const {
  const char* caller = "take_rows";
  check_values(caller, {"x", x});
  check_indices(caller, {"index", index}, {"x", x});
  return empty_with_size(x, check_dim(caller, dim, {"x", x}), index.sym_size(0), x.scalar_type());
}

void validate_range(const char* caller, Named indices, int64_t size) {
  validate_entries(caller, indices, size, [](int64_t /*i*/) { return true; });
}

void validate_edges(const char* caller, const Edges& edges, int64_t sources, int64_t count) {
  if (edges.targets.defined()) {
    validate_range(caller, {"targets", edges.targets}, count);
    if (edges.index.defined()) validate_range(caller, {"index", edges.index}, sources);
    return;
  }
  const int64_t size = edges.size(sources).expect_int();
  validate_offsets(caller, edges.offsets, edges.ends, size);
  if (!edges.index.defined()) return;
  Tensor holders;
  validate_entries(caller, {"index", edges.index}, sources, [&](int64_t i) {
    if (!holders.defined()) {
      const Tensor ones = edges.offsets.new_ones({count}, at::kFloat);
      holders = call(SegmentExpand{ones, edges.offsets, edges.ends, size, 0}).cpu();
    }
    return holders.const_data_ptr<float>()[i] != 0;
  });
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  // Inductor's CUDA graphs refuse memory that outlives a call, as a grouping does.
  const std::vector tags{at::Tag::pt2_compliant_tag, at::Tag::flexible_layout,
                         at::Tag::cudagraph_unsafe};
  library.def(
      "_edge_reduce(Tensor x, Tensor? index, Tensor? weights, Tensor? offsets, Tensor? ends, "
      "Tensor? targets, SymInt count, str op, int dim, Scalar? initial, Scalar? empty_value, "
      "ScalarType? out_dtype, bool validate) -> Tensor",
      tags);
  library.def(
      "_edge_gradient(Tensor grad, Tensor? x, Tensor? index, Tensor? weights, Tensor? offsets, "
      "Tensor? ends, Tensor? targets, SymInt sources, str op, int dim, Scalar? initial, "
      "ScalarType dtype, bool of_weights) -> Tensor",
      tags);
  define_operator(library, "_take_rows(Tensor x, Tensor index, int dim) -> Tensor");
  library.def("_edge_sorts() -> int", count_sorts);
  library.def("_forget_edges() -> ()", forget_groupings);
  implement_edge_operators<kOnlyAllocate>(library, c10::DispatchKey::Meta);
}

}  // namespace torch_ext::ops
