// An adapter's checks and formula, and the forward pass.
#include "ops/products/adapters.h"

#include <ATen/ScalarOps.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/native_dropout.h>

#include "ops/common/layer_checks.h"
#include "ops/common/steps.h"
#include "ops/products/autocast.h"

namespace torch_ext::ops {
namespace {

Tensor at_least(const Tensor& x, at::ScalarType dtype) {
  return x.to(c10::promoteTypes(x.scalar_type(), dtype));
}

// Each view costs the host, and a lone adapter's part is the whole.
Tensor part_of(const Tensor& x, int64_t dim, const c10::SymInt& first, const c10::SymInt& count) {
  const std::optional<int64_t> known = count.maybe_as_int();
  return known && known == x.sym_size(dim).maybe_as_int()
             ? x
             : x.slice_symint(dim, first, first + count);
}

// It gives the packed a and b, the thin product, and each mask that it draws.
struct ThinProducts {
  static constexpr const char* kName = "_thin_products";
  Tensor input;
  int64_t draw = 0;
  PerLayer adapters;

  static auto fields(auto& x) {
    return std::tuple_cat(std::tie(x.input, x.draw), adapter_fields(x.adapters));
  }

  variable_list run() const {
    TORCH_CHECK(input.dim() == 2, kName, ": expected a matrix, got shape ", input.sym_sizes());
    for (const Adapter& each : adapters) each.check(kName, input, each.b);
    return Adapters(adapters).multiply(input, static_cast<Draw>(draw));
  }
};

}  // namespace

std::string Adapter::schema(const char* suffix) {
  return c10::str("Tensor? lora_a", suffix, "=None, Tensor? lora_b", suffix,
                  "=None, float lora_scale", suffix, "=1., float lora_dropout", suffix, "=0.");
}

std::string adapters_schema() {
  return c10::str(Adapter::schema("0"), ", ", Adapter::schema("1"), ", ", Adapter::schema("2"));
}

void Adapter::check(const char* op, const Tensor& input, const Tensor& weight) const {
  if (!a.defined() && !b.defined()) return;
  TORCH_CHECK(a.defined() && b.defined() && weight.defined(), op,
              ": expected lora to have a, b and a layer, got None for one");
  for (const Named factor : {Named{"lora's a", a}, Named{"lora's b", b}}) {
    check_same_device(op, factor, {"input", input});
    check_operand_or_float(op, factor.name, factor.tensor.scalar_type(), input);
  }
  TORCH_CHECK(a.dim() == 2 && expect_equal(a.sym_size(1), input.sym_size(-1)), op,
              ": expected lora's a of shape [rank, ", input.sym_size(-1), "], got ", a.sym_sizes());
  check_shape(op, {"lora's b", b}, {weight.sym_size(0), a.sym_size(0)});
  TORCH_CHECK(dropout >= 0 && dropout < 1, op, ": expected lora's dropout from 0 to below 1, got ",
              dropout);
}

void Adapter::autocast() {
  for (Tensor* factor : {&a, &b}) {
    if (factor->defined() && factor->scalar_type() != at::kFloat) {
      autocast_operand(*factor, factor->device().type());
    }
  }
}

Tensor Adapter::scaled_b(at::ScalarType dtype) const {
  return at_least(b, dtype).mul(scale).to(dtype);
}

Tensor Adapter::added_to(const Tensor& sum, const Tensor& input, GemmArgs last) const {
  if (!*this) return sum;
  const at::ScalarType dtype = input.scalar_type();
  const Tensor rows = as_rows(input);
  const Tensor dropped = mask.defined() ? rows.mul(mask).div(1 - dropout)
                         : dropout > 0  ? at::dropout(rows, dropout, /*train=*/true)
                                        : rows;
  last.a = run_gemm({.a = dropped, .b = a.to(dtype).t(), .split_k = last.split_k});
  if (thin.defined()) last.a = last.a.sub(last.a.detach()).add(thin);
  last.b = scaled_b(dtype).t();
  last.scaling.c = as_rows(sum);
  last.out_dtype = last.out_dtype.value_or(sum.scalar_type());
  return run_gemm(last).view_symint(sum.sym_sizes());
}

// One entry, since each costs the host. Compiled autograd takes the numbers as constants.
void save_adapters(AutogradContext* context, std::span<const Adapter> each) {
  std::vector<c10::IValue> numbers;
  for (const Adapter& x : each) numbers.insert(numbers.end(), {x.scale, x.dropout});
  context->saved_data["adapters"] = c10::ivalue::Tuple::create(std::move(numbers));
}

void load_adapters(AutogradContext* context, std::span<Adapter> each) {
  const auto& numbers = context->saved_data["adapters"].toTupleRef().elements();
  for (size_t i = 0; i < each.size(); ++i) {
    each[i].scale = numbers[2 * i].toSymFloat().guard_float(__FILE__, __LINE__);
    each[i].dropout = numbers[2 * i + 1].toSymFloat().guard_float(__FILE__, __LINE__);
  }
}

Adapters::Adapters(std::span<const Adapter> each) : each_(each.begin(), each.end()) {
  for (const Adapter& x : each) {
    x ? add(x.a.sym_size(0), x.b.sym_size(0)) : add(std::nullopt, 0);
  }
}

void Adapters::add(const std::optional<c10::SymInt>& rank, const c10::SymInt& rows) {
  ranks_.push_back(rank);
  cols_.push_back(cols_.back() + (rank.value_or(0) + kRankStep - 1) / kRankStep * kRankStep);
  rows_.push_back(rows_.back() + rows);
}

Adapters::operator bool() const {
  return std::ranges::any_of(ranks_, [](const auto& rank) { return rank.has_value(); });
}

bool Adapters::drops() const {
  return std::ranges::any_of(each_, [](const Adapter& x) { return x.dropout > 0; });
}

Tensor Adapters::own(const Tensor& x, int64_t dim, size_t layer, bool is_padded) const {
  return part_of(x, dim, cols_[layer],
                 is_padded ? cols_[layer + 1] - cols_[layer] : ranks_[layer].value_or(0));
}

Tensor Adapters::b_of(size_t layer) const {
  return part_of(b_, 0, rows_[layer], rows_[layer + 1] - rows_[layer]);
}

void Adapters::pack() {
  if constexpr (kHasCuda) {
    if (can(a_.device(), Ability::Run)) return pack_cuda();
  }
  a_.zero_();
  b_.zero_();
  for (size_t i = 0; i < each_.size(); ++i) {
    if (!each_[i]) continue;
    own(a_, 0, i, /*is_padded=*/false).copy_(each_[i].a);
    Tensor place = own(b_of(i), 1, i, /*is_padded=*/false);
    at::mul_out(place, at_least(each_[i].b, b_.scalar_type()),
                at::native::wrapped_scalar_tensor(each_[i].scale));
  }
}

c10::SmallVector<size_t, kMostAdapters> Adapters::in_order(Draw draw) const {
  c10::SmallVector<size_t, kMostAdapters> layers;
  for (size_t i = 0; i < each_.size(); ++i) {
    if (has(i)) layers.insert(draw == Draw::LastFirst ? layers.begin() : layers.end(), i);
  }
  return layers;
}

variable_list Adapters::multiply(const Tensor& input, Draw draw) {
  const auto empty = [&](const c10::SymInt& rows, const c10::SymInt& cols, at::ScalarType dtype) {
    return at::empty_symint({rows, cols}, input.options().dtype(dtype));
  };
  const c10::SymInt rows = input.sym_size(0), k = input.sym_size(1);
  a_ = empty(cols_.back(), k, input.scalar_type());
  b_ = empty(rows_.back(), cols_.back(), input.scalar_type());
  thin_ = empty(rows, cols_.back(), input.scalar_type());
  variable_list results{a_, b_, thin_};
  if (!input.is_meta()) pack();
  if (!drops()) {
    if (!input.is_meta()) run_gemm_into({.a = input, .b = a_.t()}, thin_);
    return results;
  }
  for (const size_t i : in_order(draw)) {
    Tensor dropped = input;
    if (each_[i].dropout > 0 && input.is_meta()) {
      results.push_back(empty(rows, k, at::kBool));
    } else if (each_[i].dropout > 0) {
      const auto [values, mask] = at::native_dropout(input.contiguous(), each_[i].dropout, true);
      dropped = values;
      // An empty input gets an empty mask of its own type.
      results.push_back(mask.to(at::kBool));
    }
    const auto part = [&](const Tensor& x, int64_t dim) {
      return draw == Draw::Once ? x : own(x, dim, i);
    };
    if (!input.is_meta()) run_gemm_into({.a = dropped, .b = part(a_, 0).t()}, part(thin_, 1));
    if (draw == Draw::Once) break;
  }
  return results;
}

void Adapters::forward(const Tensor& input, Draw draw) {
  if (!*this) return;
  ThinProducts step{as_rows(input), static_cast<int64_t>(draw)};
  std::ranges::copy(each_, step.adapters.begin());
  const variable_list found = call(step);
  std::tie(a_, b_, thin_) = std::tie(found[0], found[1], found[2]);
  size_t next = 3;
  for (const size_t i : in_order(draw)) {
    if (each_[i].dropout > 0) each_[i].mask = found.at(draw == Draw::Once ? next : next++);
  }
}

Terms Adapters::terms(bool share) const {
  Terms found;
  for (size_t i = 0; *this && i < each_.size(); ++i) {
    found.inputs.push_back(share ? thin_ : own(thin_, 1, i));
    // Layers that share a launch are equally wide, so a lone adapter's b tells the other's size.
    found.weights.push_back(!share     ? own(b_of(i), 1, i)
                            : each_[i] ? b_of(i)
                                       : b_.new_zeros_symint(b_.sym_sizes()));
  }
  return found;
}

void Adapters::keep(variable_list& saved, size_t first) const {
  for (size_t i = 0; i < 2 * each_.size(); ++i) saved[first + i].reset();
  saved.insert(saved.end(), {a_, b_, thin_});
  for (size_t i = 0; i < kMostAdapters; ++i) {
    saved.push_back(i < each_.size() ? each_[i].mask : Tensor());
  }
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  define_step<ThinProducts>(library,
                            "(Tensor input, int draw, " + adapters_schema() + ") -> Tensor[]");
}

}  // namespace torch_ext::ops
