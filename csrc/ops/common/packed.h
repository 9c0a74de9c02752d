// Kernels that take an operator's arguments as one struct.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

namespace torch_ext::ops {

inline c10::OperatorHandle find_operator(const std::string& name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(("torch_ext::" + name).c_str(), "");
}

template <auto kPack, auto kKernel>
struct Packed;

template <class Args, class... Flat, Args (*kPack)(Flat...), auto kKernel>
struct Packed<kPack, kKernel> {
  static auto call(Flat... flat) { return kKernel(kPack(flat...)); }
};

// kPack takes the operator's arguments, and gives kKernel's.
template <auto kPack, auto kKernel>
void implement_packed(torch::Library& library, const char* op, c10::DispatchKey key) {
  using Kernel = Packed<kPack, kKernel>;
  library.impl(op, torch::dispatch(key, TORCH_FN(Kernel::call)));
}

}  // namespace torch_ext::ops
