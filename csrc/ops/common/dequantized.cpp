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

// The tensors come first.
constexpr size_t kRecipeTensors = 5, kRecipeArguments = 13;

std::string recipe_key(size_t input, size_t part) {
  return {'r', static_cast<char>('a' + input), static_cast<char>('0' + part)};
}

Tensor follow_recipe(torch::jit::Stack arguments) {
  const c10::NoGradGuard no_grad;
  return call_boxed("torch_ext::_dequantized", std::move(arguments));
}

const Scratch* scratch_of(const Tensor& weight) {
  if (!weight.defined() || weight.key_set().has_any(at::kTensorSubclassLike) ||
      !weight.has_storage()) {
    return nullptr;
  }
  return weight.storage().data_ptr().cast_context<Scratch>(Scratch::destroy);
}

}  // namespace

// Compiled autograd follows only the tensors that are entries of their own, and no nested tuple.
bool save_recipe(const Tensor& weight, size_t input, SavedData& saved) {
  const Scratch* scratch = scratch_of(weight);
  if (scratch == nullptr) return false;
  const torch::jit::Stack& arguments = scratch->arguments;
  for (size_t i = 0; i < kRecipeTensors; ++i) {
    if (arguments[i].isTensor()) saved[recipe_key(input, i)] = arguments[i];
  }
  std::vector<c10::IValue> constants(arguments.begin() + kRecipeTensors, arguments.end());
  if (!scratch->is_deferred) {
    constants.emplace_back(weight.storage_offset());
    constants.insert(constants.end(), weight.sizes().begin(), weight.sizes().end());
    constants.insert(constants.end(), weight.strides().begin(), weight.strides().end());
  }
  saved[recipe_key(input, kRecipeTensors)] = c10::ivalue::Tuple::create(std::move(constants));
  return true;
}

Tensor made_again(size_t input, const SavedData& saved) {
  const auto entry = [&](size_t i) {
    const auto found = saved.find(recipe_key(input, i));
    return found != saved.end() ? found->second : c10::IValue();
  };
  const c10::IValue constants = entry(kRecipeTensors);
  if (constants.isNone()) return {};
  torch::jit::Stack arguments;
  for (size_t i = 0; i < kRecipeTensors; ++i) arguments.push_back(entry(i));
  c10::DimVector view;
  for (const c10::IValue& x : constants.toTupleRef().elements()) {
    arguments.size() < kRecipeArguments ? arguments.push_back(x) : view.push_back(x.toInt());
  }
  Tensor whole = follow_recipe(std::move(arguments));
  if (view.empty()) return whole;
  const at::IntArrayRef sides = at::IntArrayRef(view).slice(1);
  return whole.as_strided(sides.slice(0, sides.size() / 2), sides.slice(sides.size() / 2), view[0]);
}

Tensor in_memory(const Tensor& weight) {
  const Scratch* scratch = scratch_of(weight);
  return scratch != nullptr && scratch->is_deferred ? follow_recipe(scratch->arguments) : weight;
}

TORCH_LIBRARY_FRAGMENT(torch_ext, library) {
  define_step<Dequantized>(
      library,
      "(Tensor packed, Tensor absmax, Tensor? nested_absmax, Tensor? nested_code, Tensor? offset, "
      "int blocksize, int nested_blocksize, str quant_type, int rows, int cols, "
      "ScalarType stored_dtype, ScalarType dtype, bool deferred=False) -> Tensor");
}

}  // namespace torch_ext::ops
