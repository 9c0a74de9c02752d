#include "ops/common/dequantized.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/empty.h>

#include "ops/common/arguments.h"

namespace torch_ext::ops {
namespace {

// What a storage holds in place of its memory.
struct Scratch {
  Tensor memory;
  torch::jit::Stack arguments;
  bool is_deferred;

  static void destroy(void* context) { delete static_cast<Scratch*>(context); }
};

Tensor call_boxed(const char* name, torch::jit::Stack stack) {
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(stack);
  return stack[0].toTensor();
}

struct Dequantized {
  static constexpr const char* kName = "_dequantized";
  Tensor packed, absmax;
  // If absmax is quantised too: its own scales, its code, and what is added to it.
  TensorOrNone nested_absmax, nested_code, offset;
  int64_t blocksize = 0, nested_blocksize = 0;
  std::string_view quant_type;
  int64_t rows = 0, cols = 0;
  // The weight was quantised from the first, and is rounded to that first, as bitsandbytes does.
  at::ScalarType stored_dtype = at::kFloat, dtype = at::kFloat;
  bool deferred = false;

  static auto fields(auto& x) {
    return std::tie(x.packed, x.absmax, x.nested_absmax, x.nested_code, x.offset, x.blocksize,
                    x.nested_blocksize, x.quant_type, x.rows, x.cols, x.stored_dtype, x.dtype,
                    x.deferred);
  }

  Tensor run() const {
    if (packed.is_meta()) return at::empty({rows, cols}, packed.options().dtype(dtype));
    // bitsandbytes' kernels believe the shape.
    const int64_t count = rows * cols;
    TORCH_CHECK(packed.is_contiguous() && static_cast<int64_t>(packed.nbytes()) * 2 >= count &&
                    absmax.numel() * blocksize >= count,
                kName, ": expected 4 bits for each of ", count, " values and a scale for each ",
                blocksize, ", got ", packed.nbytes(), " bytes and ", absmax.numel(), " scales");
    const Tensor memory = deferred ? at::empty({1}, packed.options().dtype(dtype)) : values();
    Dequantized recipe = *this;
    recipe.deferred = false;
    auto* scratch = new Scratch{memory, boxed(recipe), deferred};
    const c10::Storage storage({}, memory.nbytes(),
                               {memory.data_ptr(), scratch, Scratch::destroy, memory.device()});
    const int64_t step = deferred ? 0 : 1;
    return at::empty({0}, memory.options()).set_(storage, 0, {rows, cols}, {step * cols, step});
  }

 private:
  Tensor values() const {
    Tensor scales = absmax;
    if (nested_absmax.defined()) {
      scales = call_boxed("bitsandbytes::dequantize_blockwise",
                          {absmax, as_optional(nested_absmax), as_optional(nested_code),
                           nested_blocksize, at::kFloat})
                   .add_(offset);
    }
    return call_boxed("bitsandbytes::dequantize_4bit",
                      {packed.view({-1, 1}), scales, blocksize, quant_type, std::vector{rows, cols},
                       stored_dtype})
        .to(dtype)
        .contiguous();
  }
};

const Scratch* scratch_of(const Tensor& weight) {
  if (!weight.defined() || weight.key_set().has_any(at::kTensorSubclassLike) ||
      !weight.has_storage()) {
    return nullptr;
  }
  return weight.storage().data_ptr().cast_context<Scratch>(Scratch::destroy);
}

}  // namespace

c10::IValue recipe_for(const Tensor& weight) {
  const Scratch* scratch = scratch_of(weight);
  if (scratch == nullptr) return {};
  const c10::IValue arguments = c10::ivalue::Tuple::create(scratch->arguments);
  if (scratch->is_deferred) return c10::ivalue::Tuple::create({arguments});
  return c10::ivalue::Tuple::create(
      {arguments, weight.sizes(), weight.strides(), weight.storage_offset()});
}

Tensor in_memory(const Tensor& weight) {
  const Scratch* scratch = scratch_of(weight);
  return scratch != nullptr && scratch->is_deferred ? made_again(recipe_for(weight)) : weight;
}

Tensor made_again(const c10::IValue& recipe) {
  const auto& parts = recipe.toTupleRef().elements();
  const c10::NoGradGuard no_grad;
  Tensor whole = call_boxed("torch_ext::_dequantized", parts[0].toTupleRef().elements().vec());
  if (parts.size() == 1) return whole;
  return whole.as_strided_symint(parts[1].toSymIntVector(), parts[2].toSymIntVector(),
                                 parts[3].toSymInt());
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  define_step<Dequantized>(
      library,
      "(Tensor packed, Tensor absmax, Tensor? nested_absmax, Tensor? nested_code, Tensor? offset, "
      "int blocksize, int nested_blocksize, str quant_type, int rows, int cols, "
      "ScalarType stored_dtype, ScalarType dtype, bool deferred=False) -> Tensor");
}

}  // namespace torch_ext::ops
